"""What a reader sees on one page of a PDF."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from strata._support import pdfium
from strata._support.pdfium import Annotation, Box, Character, Shape
from strata.batch._formats import markup
from strata.batch._formats.pdf_layout import Glyph, Piece, page_text, pieces_of, tiers
from strata.batch._formats.record import Record

# A scan is a page that pictures mostly cover, with less text than a few stamps have between its margins.
_SCAN_COVER = 0.5
_STAMP_CHARACTERS = 200
_MARGIN = 0.1  # of the page's height, at its top and at its bottom
_MOST_UNKNOWN = 0.2  # of a page's characters. Bullets and mathematics account for fewer
_LEAST_UNKNOWN = 4
_THIN = 3.0  # points: the thickest line that strikes text out
_STRIKE_HEIGHT = (0.15, 0.5)  # above the baseline, in ems
_STRIKE_FILL = 0.6  # how much of such a line lies on text. The lines of a table or a chart run on
_COVERED = 0.6  # of a character's box, which is higher than its ink
_BAND = 16  # points: boxes are looked up by their height on the page, in bands
_FIELD_SIZE = 10.0  # points, taken for the text of form fields
_FIELD_LINE = 24.0  # a field that is higher has several lines, and begins at its top


class Page:
    def __init__(self, page: Any, record: Record) -> None:
        """Counts in `record` what is left out."""
        box = Box(*page.get_bbox())
        shapes = list(pdfium.shapes(page))
        pictures = [shape.box for shape in shapes if shape.kind == "picture"]
        covered = sum(picture.overlap(box) for picture in pictures) >= _SCAN_COVER * box.overlap(box)
        annotations = [each for each in pdfium.annotations(page) if each.box.overlap(box)]
        fields = [each for each in annotations if each.kind in ("field", "tick")]

        drawn = _topmost(list(pdfium.characters(page)))
        characters = _visible(drawn, box, shapes, fields)
        record.left_out["hidden characters"] += sum(each.text != "_" for each in drawn) - sum(
            each.text != "_" for each in characters
        )
        unknown = sum(map(_is_unknown, characters))
        record.left_out["characters of unknown fonts"] += unknown
        record.left_out["comments"] += sum(each.kind == "comment" for each in annotations)
        self.is_garbled = unknown >= _LEAST_UNKNOWN and unknown > _MOST_UNKNOWN * len(characters)
        self.is_scan = covered and _in_body(characters, box) < _STAMP_CHARACTERS
        record.left_out["pictures"] += 0 if covered else len(pictures)
        self.text = _text(characters, _struck(characters, shapes, annotations), fields)


def _topmost(characters: list[Character]) -> list[Character]:
    """Text may be drawn again in the same place, to look bold or for a shadow. It is seen once."""
    places = [(each.text, round(each.x), round(each.y)) for each in characters]
    last: dict[tuple[str, int, int], int] = {}
    for place, each in zip(places, characters, strict=True):
        last[place] = max(each.order, last.get(place, 0))
    return [each for place, each in zip(places, characters, strict=True) if each.order == last[place]]


def _visible(
    characters: list[Character], page: Box, shapes: list[Shape], fields: list[Annotation]
) -> list[Character]:
    """Unpainted text on a picture is what OCR found there, and white text shows on anything."""
    grounds = [shape for shape in shapes if shape.box.top - shape.box.bottom > _THIN]
    backgrounds = {
        "white": [each.box for each in grounds],
        "none": [each.box for each in grounds if each.kind == "picture"],
    }
    covers = _in_bands([each for each in grounds if each.kind == "cover"], page)
    visible = []
    for character in characters:
        centre = character.box.centre()
        if not page.holds(*centre) or _is_covered(character, covers.get(int(centre[1] // _BAND), [])):
            continue
        if character.ink in backgrounds and not any(box.holds(*centre) for box in backgrounds[character.ink]):
            continue
        if character.text == "_" and any(
            field.box.holds(centre[0], field.box.centre()[1]) and field.box.overlap(character.box)
            for field in fields
        ):
            continue  # the blank that a field fills
        visible.append(character)
    return visible


def _in_bands(shapes: list[Shape], page: Box) -> dict[int, list[Shape]]:
    bands = defaultdict(list)
    for shape in shapes:
        bottom = max(shape.box.bottom, page.bottom)
        top = min(shape.box.top, page.top)
        for band in range(int(bottom // _BAND), int(top // _BAND) + 1):
            bands[band].append(shape)
    return bands


def _is_covered(character: Character, covers: list[Shape]) -> bool:
    """Editors of PDFs correct or black out text by drawing a box over it."""
    box = character.box
    return any(
        each.order > character.order and each.box.overlap(box) > _COVERED * box.overlap(box)
        for each in covers
    )


def _in_body(characters: list[Character], page: Box) -> int:
    """Text that OCR found counts in full, however little there is."""
    if any(character.ink == "none" for character in characters):
        return _STAMP_CHARACTERS
    margin = _MARGIN * (page.top - page.bottom)
    return sum(page.bottom + margin < character.y < page.top - margin for character in characters)


def _spelled(character: Character) -> str:
    for font in ("Wingdings 2", "Wingdings", "Symbol"):
        if font.replace(" ", "") in character.font and (
            character.unmapped or not character.text.isprintable()
        ):
            return markup.in_font(character.text, font)
    return "\ufffd" if character.unmapped else character.text


def _is_unknown(character: Character) -> bool:
    text = _spelled(character)
    return text == "\ufffd" or unicodedata.category(text) in ("Cc", "Co", "Cn")


def _struck(characters: list[Character], shapes: list[Shape], annotations: list[Annotation]) -> set[int]:
    """The places in `characters` of those that a line runs through."""
    by_height: dict[int, list[int]] = defaultdict(list)
    for at, character in enumerate(characters):
        if character.turns == 0:
            low, high = (round(character.y + share * character.size) for share in _STRIKE_HEIGHT)
            for height in range(low, min(high, low + 100) + 1):
                by_height[height].append(at)
    lines = [
        each.box for each in shapes if each.kind != "picture" and each.box.top - each.box.bottom <= _THIN
    ]
    lines += [each.box for each in annotations if each.kind == "strike"]
    struck = set()
    for line in lines:
        level = by_height.get(round(line.centre()[1]), [])
        crossed = [at for at in level if line.left < characters[at].box.centre()[0] < line.right]
        width = sum(characters[at].box.right - characters[at].box.left for at in crossed)
        if width >= _STRIKE_FILL * (line.right - line.left) > _THIN:
            struck.update(crossed)
    return struck


def _turned(x: float, y: float, turns: int) -> tuple[float, float]:
    """Where a point lies once the page is turned to level text that ran `turns` quarter turns up."""
    return ((x, y), (y, -x), (-x, -y), (-y, x))[turns]


def _glyph(character: Character, turns: int, struck: bool) -> Glyph:
    box = character.box
    ends = _turned(box.left, box.bottom, turns)[0], _turned(box.right, box.top, turns)[0]
    baseline = _turned(character.x, character.y, turns)[1]
    text = "\ufffd" if _is_unknown(character) else _spelled(character)
    return Glyph(text, min(ends), max(ends), baseline, character.size, character.after_space, struck)


def _runs_down(characters: list[Character]) -> bool:
    """Whether this is Chinese or Japanese in columns, where upright characters run downwards."""
    steps = sum(
        unicodedata.east_asian_width(b.text) == "W" and abs(a.x - b.x) < a.size / 2 < a.y - b.y < 2 * a.size
        for a, b in itertools.pairwise(characters)
    )
    return 2 * steps > len(characters)


def _text(characters: list[Character], struck: set[int], fields: list[Annotation]) -> str:
    """Text that runs in another direction than most, such as a stamp in the margin, comes after it."""
    runs_down = _runs_down(characters)
    glyphs: dict[int, list[Glyph]] = {0: []}
    for at, character in enumerate(characters):
        turns = 3 if runs_down and character.turns == 0 else character.turns
        glyphs.setdefault(turns, []).append(_glyph(character, turns, at in struck))
    texts: list[str] = []
    for turns, _ in Counter({turns: len(each) for turns, each in glyphs.items()}).most_common():
        pieces = pieces_of(glyphs[turns])
        filled = (
            []
            if texts
            else [_field(each, turns, pieces) for each in fields if each.text or each.kind == "tick"]
        )
        blocks = tiers(pieces) if runs_down and not filled else [pieces + filled]
        texts += [page_text(block, by_place=bool(filled) or runs_down) for block in blocks]
    text = "\n\n".join(filter(None, texts))
    # PDFium gives a character beyond the first plane as two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _field(field: Annotation, turns: int, pieces: list[Piece]) -> Piece:
    """It goes on the line of the nearest text beside it, which is its label."""
    corners = _turned(field.box.left, field.box.bottom, turns), _turned(field.box.right, field.box.top, turns)
    left, right = sorted(x for x, _ in corners)
    bottom, top = sorted(y for _, y in corners)
    bottom = max(bottom, top - _FIELD_LINE)
    beside = [piece for piece in pieces if bottom <= piece.baseline + piece.size / 3 <= top]
    label = min(beside, key=lambda piece: max(left - piece.right, piece.left - right), default=None)
    baseline = (bottom + top) / 2 - _FIELD_SIZE / 3 if label is None else label.baseline
    tick = markup.TICKED if field.text else markup.UNTICKED
    return Piece(
        tick if field.kind == "tick" else " ".join(field.text.split()), left, right, baseline, _FIELD_SIZE
    )
