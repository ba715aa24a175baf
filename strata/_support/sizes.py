"""Sizes in bytes, as people write and read them."""

import re

from strata._support.arguments import check_number

_UNITS = {"": 1, "b": 1} | {
    f"{p}{i}b": base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))
}


def parse_bytes(name: str, size: int | str, whole: int) -> int:
    """A size such as "24GiB". A negative one leaves that much of `whole` free."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(-?\d+(?:\.\d+)?)\s*([a-z]*)\s*", size.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f'{name} must be a size such as "16GiB", not {size!r}')
        size = int(float(match[1]) * _UNITS[match[2]])
    count: int = check_number(name, size, int, -(2**62), 2**62)
    return max(0, whole + count if count < 0 else count)


def show_bytes(count: float) -> str:
    unit = next((unit for unit in ("GiB", "MiB") if count >= _UNITS[unit.lower()]), "KiB")
    return f"{count / _UNITS[unit.lower()]:.1f} {unit}"
