"""Rotary position embedding as a file describes it, scaling included."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.architectures._file import ModelFile

_DEFAULT_BASE = 10000.0  # RoPE's original
# YaRN's defaults. Pairs with more turns than the first are left alone, and with fewer than the second slowed.
_FAST_TURNS = 32.0
_SLOW_TURNS = 1.0
_NARROWEST_RAMP = 1e-3  # a ramp of no width would divide by zero


class Rope(NamedTuple):
    rates: NDArray[np.float32]  # radians per position, for each pair that turns
    scale: float  # of the cosines and sines


def read_rope(file: ModelFile, head_width: int) -> Rope:
    width = file.size("rope.dimension_count", head_width)
    base = file.number("rope.freq_base", _DEFAULT_BASE)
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
        usual_scale = 1 + 0.1 * math.log(max(factor, 1))  # the fit that YaRN recommends
        scale *= file.number("rope.scaling.yarn_attn_factor", usual_scale)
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

    def pair_with(turns: float) -> float:
        return width / 2 * math.log(trained / (2 * math.pi * turns), base)

    first = pair_with(file.number("rope.scaling.yarn_beta_fast", _FAST_TURNS))
    last = pair_with(file.number("rope.scaling.yarn_beta_slow", _SLOW_TURNS))
    if file.value("rope.scaling.yarn_truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    ramp = (np.arange(width // 2) - first) / max(last - first, _NARROWEST_RAMP)
    return np.asarray(ramp.clip(0, 1), np.float32)
