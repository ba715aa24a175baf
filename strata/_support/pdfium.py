"""The parts of PDFium's C interface that pypdfium2 does not wrap, as plain values. Lengths are in points."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import pypdfium2
from pypdfium2 import raw

_LINE_END_HYPHENS = (0x2, 0xFFFE)  # PDFium's own codes
_NEARLY_WHITE = 250  # of 255
_LONGEST_FONT_NAME = 128  # bytes, by the standard
_PASSWORD_FLAG = 1 << 13
_NO_WIDTH = 0.01  # PDFium leaves narrower text objects out of a page's text
_RECTANGLE_SEGMENTS = (4, 5)  # the last may or may not lead back to the first
_COMMENTS = (raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_HIGHLIGHT, raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_CARET)

Ink = Literal["dark", "white", "none"]


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.bottom + self.top) / 2

    def holds(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.bottom <= y <= self.top

    def overlap(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.top, other.top) - max(self.bottom, other.bottom)
        return max(width, 0) * max(height, 0)


class Character(NamedTuple):
    """`x` and `y` are on its baseline, which is turned by `turns` quarter turns to the left.

    If it is `unmapped`, its font does not say which character it is, and `text` is only its code.
    `order` is its place among all that the page draws.
    """

    text: str
    box: Box
    x: float
    y: float
    unmapped: bool
    after_space: bool
    size: float
    turns: int
    ink: Ink
    font: str
    order: int


class Shape(NamedTuple):
    """A `cover` is an opaque rectangle, which hides what has a lower `order`."""

    kind: Literal["picture", "path", "cover"]
    box: Box
    order: int


class Annotation(NamedTuple):
    """A `tick` has text if it is ticked. A `field` is a form's, or text that was typed onto the page."""

    kind: Literal["field", "tick", "strike", "comment"]
    box: Box
    text: str = ""


def _box(rectangle: Any) -> Box:
    left, right = sorted((rectangle.left, rectangle.right))
    bottom, top = sorted((rectangle.bottom, rectangle.top))
    return Box(left, bottom, right, top)


def characters(page: Any) -> Iterator[Character]:
    """All but spaces, in the order in which they are drawn."""
    for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        _widen(each)
    text_page = page.get_textpage()
    handle = text_page.raw
    drawings = [raw.FPDFText_GetTextObject(handle, at) for at in range(text_page.count_chars())]
    addresses = list(map(_address, drawings))
    orders = _orders(page, set(addresses))
    rectangle = raw.FS_RECTF()
    x = ctypes.c_double()
    y = ctypes.c_double()
    styles: dict[int | None, tuple[float, int, Ink, str, int]] = {}
    after_space = False
    for at, address in enumerate(addresses):
        code = raw.FPDFText_GetUnicode(handle, at)
        text = "-" if code in _LINE_END_HYPHENS else chr(min(code, 0x10FFFF))
        unmapped = raw.FPDFText_HasUnicodeMapError(handle, at) == 1
        if text == " " or (text.isspace() and not unmapped):
            after_space |= text not in "\r\n"
            continue
        if address not in styles:
            styles[address] = *_style(handle, at, drawings[at]), orders.get(address, sys.maxsize)
        raw.FPDFText_GetLooseCharBox(handle, at, rectangle)
        raw.FPDFText_GetCharOrigin(handle, at, x, y)
        yield Character(text, _box(rectangle), x.value, y.value, unmapped, after_space, *styles[address])
        after_space = False
    text_page.close()


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _orders(page: Any, reported: set[int | None]) -> dict[int | None, int]:
    """By a text object's address. Of two equal ones PDFium reports the first, which gets the later order."""
    orders = {}
    places: dict[tuple[int, ...], int | None] = {}
    for order, each in enumerate(page.get_objects()):
        if each.type == raw.FPDF_PAGEOBJ_TEXT:
            place = tuple(map(round, each.get_bounds()))
            if (address := _address(each.raw)) in reported:
                places[place] = address
            orders[places.get(place, address)] = order
    return orders


def _widen(text: Any) -> None:
    """Text has no width if its font is neither embedded nor installed, as is usual for Chinese and Japanese.

    The width of a stroke gives it one.
    """
    left, _, right, _ = text.get_bounds()
    if right - left < _NO_WIDTH:
        mode = raw.FPDFTextObj_GetTextRenderMode(text)
        raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_STROKE)
        raw.FPDFPageObj_SetStrokeWidth(text, 1)
        text.transform(pypdfium2.PdfMatrix())  # which measures it again
        raw.FPDFTextObj_SetTextRenderMode(text, mode)


def _style(handle: Any, at: int, drawing: Any) -> tuple[float, int, Ink, str]:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(handle, at, matrix)
    size = raw.FPDFText_GetFontSize(handle, at)
    turns = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) + (2 if size < 0 else 0)
    size = abs(size) * math.hypot(matrix.c, matrix.d)
    if size < 2:  # a bitmap font may keep its scale to itself
        rectangle = raw.FS_RECTF()
        raw.FPDFText_GetLooseCharBox(handle, at, rectangle)
        size = max(size, abs(rectangle.top - rectangle.bottom), 1.0)
    name = ctypes.create_string_buffer(_LONGEST_FONT_NAME)
    raw.FPDFText_GetFontInfo(handle, at, name, len(name), None)
    return size, turns % 4, _ink(handle, at, drawing), name.value.decode("latin-1")


def _ink(handle: Any, at: int, drawing: Any) -> Ink:
    mode = raw.FPDFTextObj_GetTextRenderMode(drawing)
    if mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
        return "none"
    *colour, alpha = (ctypes.c_uint() for _ in range(4))
    if mode != raw.FPDF_TEXTRENDERMODE_FILL or not raw.FPDFText_GetFillColor(handle, at, *colour, alpha):
        return "dark"
    if alpha.value == 0:
        return "none"
    return "white" if all(each.value >= _NEARLY_WHITE for each in colour) else "dark"


def shapes(page: Any) -> Iterator[Shape]:
    """All that is drawn but text."""
    matrices = [pypdfium2.PdfMatrix()]  # by depth: from a group's own space to the page's
    for order, each in enumerate(page.get_objects()):
        del matrices[each.level + 1 :]
        if each.type == raw.FPDF_PAGEOBJ_FORM:
            matrices.append(each.get_matrix().multiply(matrices[-1]))
        elif each.type != raw.FPDF_PAGEOBJ_TEXT:
            box = Box(*matrices[-1].on_rect(*each.get_bounds()))
            if each.type == raw.FPDF_PAGEOBJ_IMAGE:
                yield Shape("picture", box, order)
            else:
                yield Shape("cover" if _is_cover(each) else "path", box, order)


def _is_cover(path: Any) -> bool:
    """Only where that is certain: a group may be translucent, and a clip may show little of a rectangle."""
    if path.level or raw.FPDFPath_CountSegments(path) not in _RECTANGLE_SEGMENTS:
        return False
    fill = ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, fill, ctypes.c_int())
    if fill.value == raw.FPDF_FILLMODE_NONE or raw.FPDFPageObj_HasTransparency(path):
        return False
    if raw.FPDFClipPath_CountPaths(raw.FPDFPageObj_GetClipPath(path)) > 0:
        return False
    x = ctypes.c_float()
    y = ctypes.c_float()
    matrix = path.get_matrix()
    corners = set()
    for at in range(raw.FPDFPath_CountSegments(path)):
        raw.FPDFPathSegment_GetPoint(raw.FPDFPath_GetPathSegment(path, at), x, y)
        corners.add(matrix.on_point(x.value, y.value))
    return len(corners) == 4 and all(len(set(axis)) == 2 for axis in zip(*corners, strict=True))


def annotations(page: Any) -> Iterator[Annotation]:
    """Those that are shown."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        handle = raw.FPDFPage_GetAnnot(page, at)
        if not raw.FPDFAnnot_GetFlags(handle) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
            yield from _annotation(page.formenv, handle)
        raw.FPDFPage_CloseAnnot(handle)


def _annotation(form: Any, handle: Any) -> Iterator[Annotation]:
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(handle, rectangle)
    box = _box(rectangle)
    kind = raw.FPDFAnnot_GetSubtype(handle)
    if kind == raw.FPDF_ANNOT_WIDGET:
        yield _widget(form, handle, box)
    elif kind == raw.FPDF_ANNOT_FREETEXT:
        yield Annotation("field", box, _entry(handle, b"Contents"))
    elif kind == raw.FPDF_ANNOT_STRIKEOUT:
        quad = raw.FS_QUADPOINTSF()
        for at in range(raw.FPDFAnnot_CountAttachmentPoints(handle)):
            raw.FPDFAnnot_GetAttachmentPoints(handle, at, quad)
            xs = quad.x1, quad.x2, quad.x3, quad.x4
            ys = quad.y1, quad.y2, quad.y3, quad.y4
            yield Annotation("strike", Box(min(xs), min(ys), max(xs), max(ys)))
    elif kind in _COMMENTS and _entry(handle, b"Contents"):
        yield Annotation("comment", box)


def _widget(form: Any, handle: Any, box: Box) -> Annotation:
    kind = raw.FPDFAnnot_GetFormFieldType(form, handle) if form else -1
    state = _entry(handle, b"AS")
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON) or (kind < 0 and state):
        if not state and raw.FPDFAnnot_IsChecked(form, handle):
            state = "On"
        return Annotation("tick", box, "" if state == "Off" else state)
    if kind < 0:  # tools that merge PDFs often keep the fields and lose the list of them
        return Annotation("field", box, _entry(handle, b"V"))
    if (
        kind == raw.FPDF_FORMFIELD_TEXTFIELD
        and raw.FPDFAnnot_GetFormFieldFlags(form, handle) & _PASSWORD_FLAG
    ):
        return Annotation("field", box)
    labels = []
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        for at in range(raw.FPDFAnnot_GetOptionCount(form, handle)):
            if raw.FPDFAnnot_IsOptionSelected(form, handle, at):
                labels.append(_string(partial(raw.FPDFAnnot_GetOptionLabel, form, handle, at)))
    value = ", ".join(labels) or _string(partial(raw.FPDFAnnot_GetFormFieldValue, form, handle))
    return Annotation("field", box, value)


def _entry(handle: Any, key: bytes) -> str:
    return _string(partial(raw.FPDFAnnot_GetStringValue, handle, key))


def _string(get: Callable[[Any, int], int]) -> str:
    size = get(None, 0)
    buffer = ctypes.create_string_buffer(size)
    get(ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
