"""Rotary position embedding as a file describes it, scaling included."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.architectures._file import ModelFile


class Rope(NamedTuple):
    rates: NDArray[np.float32]  # radians per position, for each pair that turns
    scale: float  # of the cosines and sines


def read_rope(file: ModelFile, head_width: int) -> Rope:
    width, base = file.size("rope.dimension_count", head_width), file.number("rope.freq_base", 10000.0)
    if width % 2 or width > head_width:
        file.refuse(f"RoPE cannot turn {width} of a head's {head_width} values")
    scaling = file.value("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        file.refuse(f"RoPE scaling of the type {scaling!r} is not supported")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 1.0))
    scale = file.number("rope.scaling.attn_factor", 1.0)
    rates = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
    if scaling == "linear":
        rates /= factor
    elif scaling == "yarn":
        slowed = _yarn_ramp(file, width, base)
        rates *= slowed / factor + 1 - slowed
        scale *= file.number("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    if "rope_freqs" in file:  # Llama 3's factors
        with np.errstate(all="ignore"):
            rates /= file.floats("rope_freqs", width // 2)
    return Rope(rates.astype(np.float32), scale)


def _yarn_ramp(file: ModelFile, width: int, base: float) -> NDArray[np.float32]:
    """How far each pair is slowed: 0 if it turned many times in the trained context, 1 if hardly once."""
    for key, usual in (("yarn_log_multiplier", 0), ("yarn_ext_factor", 1)):
        if file.value(f"rope.scaling.{key}", usual) != usual:
            file.refuse(f"YaRN with a {key} is not supported")
    if base <= 1:
        file.refuse(f"YaRN needs a rope.freq_base above 1, not {base}")
    trained = file.size("rope.scaling.original_context_length", file.size("context_length"))
    first, last = (
        width / 2 * math.log(trained / (2 * math.pi * file.number(f"rope.scaling.yarn_{key}", turns)), base)
        for key, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if file.value("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    ramp = (np.arange(width // 2) - first) / max(last - first, 1e-3)
    return np.asarray(ramp.clip(0, 1), np.float32)
