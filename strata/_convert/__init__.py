"""Conversion from Hugging Face safetensors to GGUF."""
