"""Block formats, and conversion from Hugging Face safetensors to GGUF."""

from strata._binding.blocks import dequantize, quantize
from strata._convert.model import convert

__all__ = ["convert", "dequantize", "quantize"]
