"""Arrays of floats to and from the bytes of a format."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata._binding import native
from strata._gguf import FORMATS, Format

WRITABLE = ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q4_K", "IQ4_NL", "Q2_0")

# The largest magnitude each can hold: for a block, the largest half times the levels that it scales.
_HALF = float(np.finfo(np.float16).max)
_LARGEST = {
    "F32": float(np.finfo(np.float32).max),
    "F16": _HALF,
    "BF16": float.fromhex("0x1.fep127"),
    "Q8_0": _HALF * 127,
    "Q6_K": _HALF * 120 * 32,
    "Q4_K": _HALF * 63,
    "IQ4_NL": _HALF * 127,
    "Q2_0": _HALF,
}


def dequantize(data: ArrayLike | bytes, format: str) -> NDArray[np.float32]:
    """The weights in `data`, a uint8 array whose last axis holds whole blocks of `format`, such as "Q4_K"."""
    layout = find_format(format, FORMATS)
    blocks = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)
    if blocks.dtype != np.uint8:
        raise TypeError(f"data must be uint8, not {blocks.dtype}")
    if blocks.ndim == 0 or blocks.shape[-1] % layout.block_bytes:
        raise ValueError(
            f"the last axis must hold whole {layout.name} blocks of {layout.block_bytes} bytes, "
            f"but the shape is {blocks.shape}"
        )
    row = blocks.shape[-1] // layout.block_bytes * layout.block_weights
    values = np.empty((*blocks.shape[:-1], row), np.float32)
    if values.size:
        native.decode(layout.id, np.require(blocks, requirements="C"), values)
    return values


def quantize(values: ArrayLike, format: str) -> NDArray[np.uint8]:
    """The bytes of `values` as Q8_0, Q6_K, Q4_K, IQ4_NL, Q2_0, F32, F16 or BF16, along the last axis."""
    layout = find_format(format, WRITABLE)
    array = np.asarray(values)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"values must be real numbers, not {array.dtype}")
    if array.ndim == 0 or array.shape[-1] % layout.block_weights:
        raise ValueError(
            f"the last axis must hold whole {layout.name} blocks of {layout.block_weights} weights, "
            f"but the shape is {array.shape}"
        )
    for extreme in (float(array.min(initial=0)), float(array.max(initial=0))):
        if not abs(extreme) <= _LARGEST[layout.name]:
            raise ValueError(
                f"values must be finite and within the range of {layout.name}; found {extreme:g}"
            )

    floats = np.require(array, np.float32, ["C", "A"])
    match layout.name:
        case "F32":
            return floats.copy().view(np.uint8)
        case "F16":
            return floats.astype(np.float16).view(np.uint8)
        case "BF16":
            bits = floats.view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)  # ties to even
    blocks = np.empty((*floats.shape[:-1], layout.nbytes(floats.shape[-1])), np.uint8)
    if blocks.size:
        native.encode(layout.id, floats, blocks)
    return blocks


def find_format(name: str, choices: Collection[str]) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"format must be a name such as 'Q8_0', not {name!r}")
    if name.upper() not in choices:
        raise ValueError(f"format must be one of {', '.join(choices)}, not {name!r}")
    return FORMATS[name.upper()]
