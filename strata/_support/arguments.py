"""Checks of the numbers that callers pass."""

import numbers
from typing import Any

LARGE = 1e30  # beyond any sensible argument, yet finite as a float32


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise TypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    if not lowest <= kind(value) <= highest:
        bounds = (
            f"from {lowest:g} to {highest:g}" if highest < LARGE else f"at least {lowest:g}, and not huge"
        )
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return kind(value)
