"""How plain text shows what a page shows by its looks. All formats share these spellings."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

TICKED = "☒"
UNTICKED = "☐"

_NEEDS_NO_RAISING = re.compile(r"st|nd|rd|th|er|re|ème|[ºª°®™*†‡]+|TM|\[.*\]")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_MOST_ROMAN = 3999
# Symbol fonts draw these in place of the character with that code.
_SYMBOLS = {
    "wingdings": dict(zip("\xfe\xfd\x78\xa8\x6f\x71\x72\xfc\xfb\xa7\x6c", "☒☒☒☐☐☐☐✓✗▪●", strict=True)),
    "wingdings 2": dict(zip("\x52\x53\x54\x51\xa3\x2a\x50\x4f", "☒☒☒☒☐☐✓✗", strict=True)),
    "symbol": dict(
        zip("\xa3\xb3\xb1\xb4\xb8\xb9\xb0\xb7\xd6\xbb\xa5abgdlmpsDSW", "≤≥±×÷≠°•√≈∞αβγδλμπσΔΣΩ", strict=True)
    ),
}
_SYMBOL_AREA = range(0xF000, 0xF100)  # where Office and PDFs keep a symbol font's codes


class Look(NamedTuple):
    struck: bool = False
    raised: bool = False
    lowered: bool = False


Run = tuple[str, Look]
PLAIN = Look()


def marked(text: str, look: Look) -> str:
    """`~~struck~~`, `10^6` and `H₂O`."""
    core = text.strip()
    if not core or look == PLAIN:
        return text
    before, _, after = text.partition(core)
    grouped = core if re.fullmatch(r"[-−+]?\w+", core) else f"({core})"
    if look.raised and not _NEEDS_NO_RAISING.fullmatch(core):
        core = f"^{grouped}"
    elif look.lowered:
        core = core.translate(_LOWERED) if core.isdecimal() else f"_{grouped}"
    return f"{before}~~{core}~~{after}" if look.struck else f"{before}{core}{after}"


def joined(runs: Iterable[Run]) -> str:
    """Neighbours that look alike are marked as one. A space keeps digits from running into a marked piece."""
    pieces = []
    last = PLAIN
    for look, group in itertools.groupby((run for run in runs if run[0]), key=lambda run: run[1]):
        text = marked("".join(text for text, _ in group), look)
        if (last.struck and text[0].isalnum()) or (last.raised and text[0].isdigit()):
            pieces.append(" ")
        pieces.append(text)
        last = look
    return "".join(pieces)


def in_font(text: str, font: str) -> str:
    """The characters that `font` draws for `text`."""
    symbols = _SYMBOLS.get(font.lower())
    if symbols is None:
        return text
    codes = (chr(ord(each) & 0xFF) if ord(each) in _SYMBOL_AREA else each for each in text)
    return "".join(symbols.get(code, code) for code in codes)


def table(rows: Iterable[Sequence[str]]) -> str:
    """A line for each row. The caller repeats a merged cell wherever it lies, so that columns line up."""
    lines = (" | ".join(" ".join(cell.split()) for cell in row) for row in rows if any(map(str.strip, row)))
    return "\n".join(lines)


def roman(number: int) -> str:
    if not 0 < number <= _MOST_ROMAN:
        return str(number)
    numeral = ""
    for letters, value in _ROMAN.items():
        count, number = divmod(number, value)
        numeral += letters * count
    return numeral


def repeated_letter(number: int) -> str:
    """As Office counts: y, z, aa, bb."""
    rounds, place = divmod(number - 1, 26)
    return chr(ord("a") + place) * (rounds + 1) if number > 0 else str(number)


def tidy(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", text).strip()
