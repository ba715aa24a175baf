"""The numeric options of a call: their ranges, their defaults, and what the sampler takes of them."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from strata._support.arguments import LARGE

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


def sampler_fields(options: Mapping[str, Any], defaults: Mapping[str, float]) -> dict[str, float]:
    """The numbers of `strata_sampling` that come from options alone."""
    fields = {
        name: default if options.get(name) is None else options[name] for name, default in defaults.items()
    }
    seed, logprobs = options.get("seed"), options.get("logprobs")
    fields["seed"] = secrets.randbits(64) if seed is None else seed % 2**64
    fields["logprobs"] = -1 if logprobs is None else logprobs
    return fields
