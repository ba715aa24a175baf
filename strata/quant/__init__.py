"""Block formats, and conversion from Hugging Face safetensors to GGUF."""
