"""OpenAI's protocols, with the additions of llama.cpp and vLLM."""
