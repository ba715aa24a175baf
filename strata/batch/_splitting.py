"""Cutting a text into parts that fit."""

import bisect
import re
from collections.abc import Callable, Iterator

from strata._text.pictures import MARK

_UNIT = re.compile(rf"{MARK.pattern}|.", re.DOTALL)  # a picture is never cut
# Paragraph ends first. Each of the others serves only where not one piece of the kind before fits.
_ENDS = (*map(re.compile, (r"\n\s*\n", r"[\n\r]", r"[.!?]\s+|[。\uff01\uff1f]", r"\s+")), _UNIT)


def split(text: str, size: int, count: Callable[[str], int]) -> Iterator[tuple[int, int]]:
    """Spans that cover `text` with no gap or overlap, each with a `count` of at most `size`."""
    start = 0
    while start < len(text):
        end = start + _first_part(text, start, size, count)
        yield start, end
        start = end


def _first_part(text: str, start: int, size: int, count: Callable[[str], int]) -> int:
    reach = 4 * size  # a first guess, at four characters to a token
    while count(piece := text[start : start + reach]) <= size:
        if start + reach >= len(text):
            return len(piece)
        reach *= 2
    indent = len(piece) - len(piece.lstrip())
    for pattern in _ENDS:
        skipped = 0 if pattern is _ENDS[-1] else indent  # a part of only spaces is the last resort
        ends = [found.end() for found in pattern.finditer(piece, skipped)]
        if fitting := bisect.bisect_right(ends, size, key=lambda end: count(piece[:end])):
            return ends[fitting - 1]
    return next(_UNIT.finditer(piece)).end()
