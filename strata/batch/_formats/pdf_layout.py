"""From characters and their places on a page to lines of text. A table keeps its rows and its columns."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from strata.batch._formats import markup
from strata.batch._formats.markup import Look

# Distances are in ems: multiples of the font's size.
_WORD_GAP = 0.2
_CELL_GAP = 1.0  # wider than the spaces of justified text
_SAME_LINE = 0.55  # more than a superscript rises, and less than lines are apart
_RISE = 0.12
_SMALLER = 0.9  # the size of a superscript or subscript, against its line's
_PARAGRAPH_GAP = 1.7
_CHARACTER_WIDTH = 0.5
_MOST_INDENT = 300  # characters; a page of tiny print must not turn into megabytes of spaces
# A column of prose has at least this many lines in a row, of this many characters, that nearly fill it.
_PROSE_LINES = 4
_PROSE_CHARACTERS = 25
_FULL_LINE = 0.85


@dataclass(slots=True)
class Glyph:
    """Placed so that its text runs to the right, and `baseline` grows upwards."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    after_space: bool = False
    struck: bool = False


@dataclass(slots=True)
class Piece:
    """Text on one line with no wide gap in it, such as a cell."""

    text: str
    left: float
    right: float
    baseline: float
    size: float


def pieces_of(glyphs: Iterable[Glyph]) -> list[Piece]:
    """In the order in which they were drawn."""
    groups: list[list[Glyph]] = []
    for glyph in glyphs:
        if groups and _adjoins(groups[-1][-1], glyph):
            groups[-1].append(glyph)
        else:
            groups.append([glyph])
    return list(map(_piece, groups))


def _gap(a: Glyph, b: Glyph) -> float:
    return max(b.left - a.right, a.left - b.right) / max(a.size, b.size)  # some scripts run to the left


def _adjoins(a: Glyph, b: Glyph) -> bool:
    return abs(a.baseline - b.baseline) < _SAME_LINE * max(a.size, b.size) and _gap(a, b) < _CELL_GAP


def _piece(glyphs: list[Glyph]) -> Piece:
    usual = statistics.median_high(glyph.size for glyph in glyphs)
    size = max(usual, glyphs[0].size) if len(glyphs) < _PROSE_CHARACTERS else usual
    baseline = statistics.median_low(glyph.baseline for glyph in glyphs if glyph.size == size)
    runs = []
    for at, glyph in enumerate(glyphs):
        rise = (glyph.baseline - baseline) / size
        small = glyph.size < _SMALLER * size
        look = Look(glyph.struck, rise > (_RISE if small else 2 * _RISE), small and rise < -_RISE)
        spaced = at and (glyph.after_space or _gap(glyphs[at - 1], glyph) > _WORD_GAP)
        runs.append((f" {glyph.text}" if spaced else glyph.text, look))
    left = min(glyph.left for glyph in glyphs)
    right = max(glyph.right for glyph in glyphs)
    return Piece(markup.joined(runs), left, right, baseline, size)


def page_text(pieces: list[Piece], *, by_place: bool) -> str:
    """Rows go by their place, but columns of prose in the order drawn, unless `by_place` is set."""
    if not pieces:
        return ""
    in_columns = not by_place and _has_columns(pieces)
    rows = list(_rows(pieces if in_columns else sorted(pieces, key=lambda piece: -piece.baseline)))
    margin = min(piece.left for piece in pieces)
    width = _CHARACTER_WIDTH * statistics.median(piece.size for piece in pieces)
    lines = []
    for at, row in enumerate(rows):
        if at and abs(rows[at - 1][0].baseline - row[0].baseline) > _PARAGRAPH_GAP * row[0].size:
            lines.append("")
        lines.append(_line(row, row[0].left if in_columns else margin, width))
    return "\n".join(lines)


def tiers(pieces: list[Piece]) -> list[list[Piece]]:
    """Divided wherever a gap runs across all lines. Vertical writing is often set in two or more tiers."""
    found: list[list[Piece]] = []
    end = -math.inf
    for piece in sorted(pieces, key=lambda piece: piece.left):
        if piece.left > end:
            found.append([])
        found[-1].append(piece)
        end = max(end, piece.right)
    return found


def _rows(pieces: list[Piece]) -> Iterator[list[Piece]]:
    row: list[Piece] = []
    for piece in pieces:
        if row and abs(row[0].baseline - piece.baseline) > _SAME_LINE * min(row[0].size, piece.size):
            yield sorted(row, key=lambda each: each.left)
            row = []
        row.append(piece)
    yield sorted(row, key=lambda each: each.left)


def _line(row: list[Piece], margin: float, width: float) -> str:
    """Spaces bring each piece to its column, so that an empty cell does not shift the next one."""
    parts = []
    length = 0
    for at, piece in enumerate(row):
        spaces = min(round((piece.left - margin) / width), _MOST_INDENT) - length
        if at:
            is_near = piece.left - row[at - 1].right < _CELL_GAP * piece.size
            spaces = 1 if is_near else max(spaces, 2)
        parts.append(" " * spaces + piece.text)
        length += len(parts[-1])
    return "".join(parts)


def _has_columns(pieces: list[Piece]) -> bool:
    """Whether two stretches of prose stand side by side."""
    stretches = []
    for at in range(len(pieces) - _PROSE_LINES + 1):
        lines = pieces[at : at + _PROSE_LINES]
        if _is_prose(lines):
            stretches.append((lines[-1].baseline, lines[0].baseline, lines[0].left, lines[0].right))
    stretches.sort()
    return any(b[0] < a[1] and (a[3] < b[2] or b[3] < a[2]) for a, b in itertools.pairwise(stretches))


def _is_prose(lines: list[Piece]) -> bool:
    width = max(line.right for line in lines) - min(line.left for line in lines)
    if any(
        len(line.text) < _PROSE_CHARACTERS or line.right - line.left < _FULL_LINE * width for line in lines
    ):
        return False
    return all(0 < a.baseline - b.baseline < _PARAGRAPH_GAP * a.size for a, b in itertools.pairwise(lines))
