"""Sizes in bytes, as people write and read them."""

import re

from strata._support.arguments import check_number

_UNITS = {
    "": 1, "b": 1,
    "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12,
    "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
}  # fmt: skip
_LARGEST = 1 << 62  # sums of two still fit the engine's 64 bits
_FEWEST_BARE_BYTES = 1024  # whoever writes a smaller number with no unit has another unit in mind


def parse_bytes(name: str, size: int | str, whole: int) -> int:
    """A size such as "24GiB". A negative one leaves that much of `whole` free."""
    count = _signed_bytes(name, size)
    return max(0, whole + count) if count < 0 else count


def parse_limit(name: str, size: int | str) -> int:
    """A size that is part of no whole, and so cannot be negative."""
    count = _signed_bytes(name, size)
    if count < 0:
        raise ValueError(f"{name} cannot be negative, and is {size!r}")
    return count


def _signed_bytes(name: str, size: int | str) -> int:
    unit = ""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(-?\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", size.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f'{name} must be a size such as "16GiB" or "500MB", not {size!r}')
        number = float(match[1])
        unit = match[2]
    else:
        number = check_number(name, size, int, -_LARGEST, _LARGEST)
    if not unit and 0 < abs(number) < _FEWEST_BARE_BYTES:
        raise ValueError(
            f'{name} is {number:g} with no unit, which means bytes: add one, as in "{number:g}GiB"'
        )
    count: int = check_number(name, int(number * _UNITS[unit]), int, -_LARGEST, _LARGEST)
    return count


def show_bytes(count: float) -> str:
    unit = next((unit for unit in ("GiB", "MiB") if count >= _UNITS[unit.lower()]), "KiB")
    return f"{count / _UNITS[unit.lower()]:.1f} {unit}"
