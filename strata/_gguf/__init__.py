"""Reading GGUF files. Nothing here imports the `gguf` package, whose reader is too slow to open a model."""

from strata._gguf.formats import FORMATS, Format
from strata._gguf.header import Header, Tensor, read_header
from strata._gguf.pack import Pack, open_pack

__all__ = ["FORMATS", "Format", "Header", "Pack", "Tensor", "open_pack", "read_header"]
