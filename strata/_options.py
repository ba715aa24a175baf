"""The numbers in a call's options: their ranges, their defaults, and what the sampler takes of them."""

import math
import secrets
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from strata._support.arguments import LARGE

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Think: TypeAlias = bool | int | Effort

RANDOM_SEED = -1  # as in llama.cpp and vLLM
# The tokens of thought that an effort allows, so that it means something to a model that knows no efforts.
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}

# Each number's type and range.
NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, LARGE),
    "top_k": (int, 0, 2**31),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -LARGE, LARGE),
    "frequency_penalty": (float, -LARGE, LARGE),
    "repetition_penalty": (float, 1e-6, LARGE),
    "seed": (int, -math.inf, math.inf),
    "timeout": (float, 0, math.inf),
}
# For those who bring another library's way to say "off".
ADVICE = {
    "max_tokens": "leave it out, or pass None, for no limit",
    "top_k": "0 turns it off",
    "top_p": "1 turns it off",
    "min_p": "0 turns it off",
    "repetition_penalty": "1 turns it off",
    "timeout": "leave it out, or pass None, for no limit",
}
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_FALLBACKS = {
    "temperature": 0.7,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}


def sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, float]:
    """The model file's recommendations, where it has sensible ones."""
    defaults = dict(_FALLBACKS)
    for name, key in _FILE_KEYS.items():
        kind, lowest, highest = NUMBERS[name]
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and lowest <= value <= highest:
            defaults[name] = kind(value)
    return defaults


def thinking_budget(think: Think | None) -> int | None:
    """The most tokens in a thought; None for no limit."""
    if think is None or think is True:
        return None
    return _BUDGETS.get(think) if isinstance(think, str) else int(think)


def sampler_fields(options: Mapping[str, Any], defaults: Mapping[str, float]) -> dict[str, float]:
    """The numbers of `strata_sampling` that come from options alone."""
    fields = {
        name: default if options.get(name) is None else options[name] for name, default in defaults.items()
    }
    seed = options.get("seed")
    fields["seed"] = secrets.randbits(64) if seed is None or seed == RANDOM_SEED else seed % 2**64
    logprobs = options.get("logprobs")
    fields["logprobs"] = -1 if logprobs is None else logprobs
    return fields
