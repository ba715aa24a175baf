"""The text of a Word file as its pages show it, with tracked changes accepted."""

import re
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring

from strata.batch._formats import markup
from strata.batch._formats.docx_numbering import Numbering, spell
from strata.batch._formats.docx_styles import Styles, first, is_on, value
from strata.batch._formats.markup import PLAIN, Look, Run
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Properties hold tab stops, a text box is stored a second time as a fallback, and `rt` is a reading aid.
_UNSEEN = ("del", "moveFrom", "pPr", "rPr", "sdtPr", "Fallback", "rt")
_LEFT_OUT = {
    "pic": "pictures",
    "imagedata": "pictures",
    "chart": "charts",
    "relIds": "diagrams",
    "OLEObject": "embedded files",
    "commentReference": "comments",
}
_FORMULAS = {
    "f": "({num})/({den})",
    "sSup": "{e}^({sup})",
    "sSub": "{e}_({sub})",
    "sSubSup": "{e}_({sub})^({sup})",
    "rad": "{deg}√({e})",
}
_NOTE_NUMBERS = {"footnote": "decimal", "endnote": "lowerRoman"}
_FINE_GRID = 2  # columns of the grid for each cell of the fullest row
_MOST_COLUMNS = 63  # Word's own limit


def read_docx(archive: zipfile.ZipFile) -> Record:
    def parts(pattern: str) -> list[Element]:
        names = sorted(name for name in archive.namelist() if re.fullmatch(rf"word/{pattern}\.xml", name))
        return [_parse(archive.read(name)) for name in names]

    def part(name: str) -> Element:
        return next(iter(parts(name)), Element(name))

    styles = Styles(part("styles"))
    reader = _Reader(styles, Numbering(part("numbering"), styles))
    links = _parse(archive.read("_rels/.rels")) if "_rels/.rels" in archive.namelist() else Element("none")
    named = [link.get("Target", "") for link in links if link.get("Type", "").endswith("/officeDocument")]
    body = reader.text(_parse(archive.read(named[0].lstrip("/") if named else "word/document.xml")))
    if not body and reader.record.left_out["pictures"]:
        raise FormatError("its pages hold only pictures: if they are scans, run OCR first")
    notes = [reader.notes(kind, part(f"{kind}s")) for kind in _NOTE_NUMBERS]
    headers = dict.fromkeys(map(reader.text, parts(r"header\d*")))
    footers = dict.fromkeys(map(reader.text, parts(r"footer\d*")))
    reader.record.text = markup.tidy("\n\n".join([*headers, body, *notes, *footers]))
    return reader.record


def _parse(xml: bytes) -> Element:
    """Without namespaces, which differ between the format's two editions."""
    root = fromstring(xml)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        if element.keys():
            element.attrib = {name.rpartition("}")[2]: each for name, each in element.items()}
    return root


def _children(element: Element, tag: str) -> Iterator[Element]:
    """Also those that a content control wraps."""
    for child in element:
        if child.tag == tag:
            yield child
        elif child.tag in ("sdt", "sdtContent", "customXml", "ins"):
            yield from _children(child, tag)


class _Reader:
    def __init__(self, styles: Styles, numbering: Numbering) -> None:
        self.record = Record()
        self._styles = styles
        self._numbering = numbering
        self._marks: dict[str, dict[str, str]] = {kind: {} for kind in _NOTE_NUMBERS}

    def text(self, element: Element) -> str:
        return markup.joined(self._inside(element, [])).strip()

    def notes(self, kind: str, root: Element) -> str:
        """In the order of their marks. A note whose mark was deleted is not shown."""
        notes = {note.get("id", ""): note for note in root}
        marks = list(self._marks[kind].items())
        return "\n".join(f"{mark}: {self.text(notes[id])}" for id, mark in marks if id in notes)

    def _inside(self, element: Element, styles: list[Element]) -> Iterator[Run]:
        for child in element:
            yield from self._runs(child, styles)

    def _runs(self, element: Element, styles: list[Element]) -> Iterator[Run]:
        """`styles` are those of the paragraph that it is in."""
        tag = element.tag
        if tag in _UNSEEN:
            return
        if tag == "altChunk":
            raise FormatError(
                "part of its text is in a file embedded in it: open it in Word, and save it again"
            )
        if tag in _LEFT_OUT:
            self.record.left_out[_LEFT_OUT[tag]] += 1
        elif tag == "p":
            yield self._paragraph(element), PLAIN
        elif tag == "tbl":
            yield self._table(element) + "\n\n", PLAIN
        elif tag == "r":
            yield from self._run(element, styles)
        elif tag == "txbxContent":
            yield f"\n{self.text(element)}\n", PLAIN
        elif tag in _FORMULAS and len(element):  # old drawings have an `f` of their own, which is empty
            slots = dict.fromkeys(("e", "num", "den", "sup", "sub", "deg"), "")
            yield _FORMULAS[tag].format_map(slots | {each.tag: self.text(each) for each in element}), PLAIN
        elif tag == "d":
            inner = ", ".join(map(self.text, element.findall("e")))
            yield value(element, "dPr/begChr", "(") + inner + value(element, "dPr/endChr", ")"), PLAIN
        elif tag == "nary":
            yield value(element, "naryPr/chr", "∫") + " ".join(map(self.text, element)), PLAIN
        else:
            yield from self._inside(element, styles)

    def _paragraph(self, paragraph: Element) -> str:
        styles = self._styles.of_paragraph(paragraph)
        text = markup.joined(self._inside(paragraph, styles))
        end = [*paragraph.findall("pPr"), *styles]
        removed = any(paragraph.find(f"pPr/rPr/{tag}") is not None for tag in ("del", "moveFrom"))
        if not text and (removed or is_on(first(end, "rPr/vanish"))):
            return ""  # it has no number either
        return f"{self._numbering.label(paragraph)}{text}\n\n"

    def _run(self, run: Element, styles: list[Element]) -> Iterator[Run]:
        holders = [run, *self._styles.chain(value(run, "rPr/rStyle")), *styles]
        if is_on(first(holders, "rPr/vanish")):
            self.record.left_out["pieces of hidden text"] += bool(run.findtext("t"))
            return
        height = value(first(holders, "rPr/vertAlign"))
        struck = is_on(first(holders, "rPr/strike")) or is_on(first(holders, "rPr/dstrike"))
        look = Look(struck, height == "superscript", height == "subscript")
        fonts = first(holders, "rPr/rFonts")
        font = "" if fonts is None else fonts.get("ascii", "")
        for child in run:
            kind = child.tag.removesuffix("Reference")
            if child.tag == "t":
                yield markup.in_font(child.text or "", font), look
            elif child.tag in _CHARACTERS:
                yield _CHARACTERS[child.tag], PLAIN
            elif child.tag == "sym":
                yield markup.in_font(chr(int(child.get("char", "20"), 16)), child.get("font", "")), look
            elif child.tag == "fldChar":
                yield _field(child), PLAIN
            elif kind in _NOTE_NUMBERS:
                marks = self._marks[kind]
                mark = f"[^{spell(len(marks) + 1, _NOTE_NUMBERS[kind])}]"
                yield marks.setdefault(child.get("id", ""), mark), PLAIN
            else:
                yield from self._runs(child, styles)

    def _table(self, table: Element) -> str:
        rows: list[list[str]] = []
        unrepeated: list[list[str]] = []
        above: list[str] = []
        for row in _children(table, "tr"):
            if row.find("trPr/del") is not None:
                continue
            own = list(_children(row, "tc"))
            cells = [""] * min(int(value(row, "trPr/gridBefore", "0")), _MOST_COLUMNS)
            unrepeated.append(cells.copy())
            for cell in own:
                if _continues(cell, "vMerge") and len(cells) < len(above):
                    text = above[len(cells)]
                elif _continues(cell, "hMerge") and cells:
                    text = cells[-1]
                else:
                    text = self.text(cell)
                unrepeated[-1].append(text)
                cells += [text] * min(int(value(cell, "tcPr/gridSpan", "1")), _MOST_COLUMNS)
            above = cells
            rows.append(cells[-1:] if len(own) == 1 else cells)
        # Forms are laid out on a grid much finer than any row. Its columns mean nothing to a reader.
        is_fine = max(map(len, rows), default=0) >= _FINE_GRID * max(map(len, unrepeated), default=0)
        return markup.table(unrepeated if is_fine else rows)


def _continues(cell: Element, merge: str) -> bool:
    found = cell.find(f"tcPr/{merge}")
    return found is not None and found.get("val") != "restart"


def _field(start: Element) -> str:
    """A tick box or a drop-down list of the older kind, whose state is not among the text."""
    if (box := start.find("ffData/checkBox")) is not None:
        state = box.find("default") if box.find("checked") is None else box.find("checked")
        return markup.TICKED if is_on(state) else markup.UNTICKED
    if entries := start.findall("ffData/ddList/listEntry"):
        chosen = value(start, "ffData/ddList/result") or value(start, "ffData/ddList/default", "0")
        return value(entries[int(chosen)])
    return ""
