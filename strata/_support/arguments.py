"""Checks of the numbers that callers pass."""

import numbers
from typing import Any

LARGE = 1e30  # beyond any sensible argument, yet finite as a float32
_WORTH_NAMING = 1 << 30  # a higher bound only guards a machine type, so it is named only to one who passes it


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float, advice: str = "") -> Any:
    """`value` as a plain `kind`, which is int or float. `advice` ends the message if it is out of range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise TypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    number: Any = value
    if lowest <= number <= highest:
        try:
            return kind(number)
        except OverflowError:
            raise ValueError(f"{name} is too large") from None
    if number != number:
        raise ValueError(f"{name} must be a number, not NaN")
    if max(-lowest, highest) < _WORTH_NAMING:
        bounds = f"from {_show(lowest)} to {_show(highest)}"
    elif number < lowest:
        bounds = f"at least {_show(lowest)}"
    else:
        raise ValueError(f"{name} is too large: it must be at most {_show(highest)}")
    raise ValueError(f"{name} must be {bounds}, not {number}" + (f": {advice}" if advice else ""))


def _show(bound: float) -> str:
    return f"{bound:,}" if isinstance(bound, int) else f"{bound:g}"
