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


def yarn_gain(file: ModelFile, mscale: float) -> float:
    """The factor on queries and keys that YaRN recommends, if `mscale` is 1."""
    if file.value("rope.scaling.type", "") != "yarn":
        return 1
    return 1 + 0.1 * mscale * math.log(max(file.number("rope.scaling.factor", 1.0), 1))


def read_local_rates(file: ModelFile, head_width: int) -> NDArray[np.float32]:
    """Those of Gemma's sliding layers, which are never scaled."""
    return _rates(
        file, "rope.dimension_count_swa", head_width, file.number("rope.freq_base_swa", _DEFAULT_BASE)
    )


def _rates(file: ModelFile, key: str, head_width: int, base: float) -> NDArray[np.float32]:
    width = file.size(key, head_width)
    if width % 2 or width > head_width:
        file.refuse(f"RoPE cannot turn {width} of a head's {head_width} values")
    powers = np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
    return np.asarray(1 / powers, np.float32)


def read_rope(
    file: ModelFile, head_width: int, *, truncates: bool = True, yarn_scale: float | None = None
) -> Rope:
    """The last two are for YaRN, where the file does not say. A `yarn_scale` answers for its `mscale`."""
    base = file.number("rope.freq_base", _DEFAULT_BASE)
    rates = _rates(file, "rope.dimension_count", head_width, base)
    scaling = file.value("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        file.refuse(f"RoPE scaling of the type {scaling!r} is not supported")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 1.0))
    scale = file.number("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        rates /= factor
    elif scaling == "yarn":
        if yarn_scale is None and file.number_or_zero("rope.scaling.yarn_log_multiplier"):
            file.refuse("YaRN with a yarn_log_multiplier is not supported in this architecture")
        slowed = _yarn_ramp(file, 2 * len(rates), base, truncates)
        rates *= slowed / factor + 1 - slowed
        scale *= file.number("rope.scaling.yarn_attn_factor", yarn_scale or yarn_gain(file, 1))
    if "rope_freqs" in file:  # Llama 3's factors
        with np.errstate(all="ignore"):
            rates /= file.floats("rope_freqs", len(rates))
    return Rope(rates.astype(np.float32), scale)


def read_axes(file: ModelFile, pairs: int) -> list[int] | None:
    """The axis that each pair turns by, if the model sees pictures. The axes take turns while they last."""
    if file.placeholder is None or not file.value("rope.dimension_sections", []):
        return None
    sections = file.integers("rope.dimension_sections", least=3)
    return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]


def _yarn_ramp(file: ModelFile, width: int, base: float, truncates: bool) -> NDArray[np.float32]:
    """How far each pair is slowed: 0 if it turned many times in the trained context, 1 if hardly once."""
    if file.value("rope.scaling.yarn_ext_factor", 1) != 1:
        file.refuse("YaRN with a yarn_ext_factor is not supported")
    if base <= 1:
        file.refuse(f"YaRN needs a rope.freq_base above 1, not {base}")
    trained = file.size("rope.scaling.original_context_length", file.size("context_length"))

    def pair_with(turns: float) -> float:
        return width / 2 * math.log(trained / (2 * math.pi * turns), base)

    first = pair_with(file.number("rope.scaling.yarn_beta_fast", _FAST_TURNS))
    last = pair_with(file.number("rope.scaling.yarn_beta_slow", _SLOW_TURNS))
    if file.value("rope.scaling.yarn_truncate", truncates):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    ramp = (np.arange(width // 2) - first) / max(last - first, _NARROWEST_RAMP)
    return np.asarray(ramp.clip(0, 1), np.float32)
