"""Block formats, and conversion from Hugging Face safetensors to GGUF."""

from strata.quant._blocks import dequantize, quantize
from strata.quant._convert import convert

__all__ = ["convert", "dequantize", "quantize"]
