"""Pieces that several architectures share."""

import numpy as np
from numpy.typing import NDArray

from strata._program import Program, Value, Weight
from strata.architectures._file import ModelFile


def rope_rates(file: ModelFile, head_width: int) -> NDArray[np.float32]:
    """Radians per position for each pair that turns."""
    width = file.size("rope.dimension_count", head_width)
    if width % 2 or width > head_width:
        file.refuse(f"RoPE cannot turn {width} of a head's {head_width} values")
    scaling = file.value("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        file.refuse(f"RoPE scaling of the type {scaling!r} is not supported")
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    rates = 1 / np.float32(file.number("rope.freq_base", 10000.0)) ** exponents
    if scaling == "linear":
        rates /= file.number("rope.scaling.factor", file.number("rope.scale_linear", 1.0))
    if "rope_freqs" in file:
        with np.errstate(all="ignore"):
            rates /= file.floats("rope_freqs", width // 2)
    return rates.astype(np.float32)


def swiglu(
    file: ModelFile, prefix: str, suffix: str, hidden: int, *count: int
) -> tuple[Weight, Weight, Weight]:
    """The gate, up and down weights of one feed-forward block, or of `count` experts."""
    down = file.weight(f"{prefix}ffn_down{suffix}", *count, file.width, hidden)
    if f"{prefix}ffn_gate_up{suffix}" in file:
        return *file.weight(f"{prefix}ffn_gate_up{suffix}", *count, 2 * hidden, file.width).halves(), down
    gate, up = (
        file.weight(f"{prefix}ffn_{name}{suffix}", *count, hidden, file.width) for name in ("gate", "up")
    )
    return gate, up, down


def logits(file: ModelFile, p: Program, x: Value, embedding: Weight, scale: float = 1.0) -> None:
    p.project(
        x, file.weight("output", embedding.rows, file.width) if "output" in file else embedding, scale=scale
    )
