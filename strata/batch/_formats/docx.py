"""The text of a Word file, with tracked changes accepted."""

import re
import zipfile
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

from strata.batch._formats.text import FormatError

_PARTS = (r"header\d*", r"document\d*", "footnotes", "endnotes", r"footer\d*")  # in the order of reading
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Properties hold tab stops, and a text box is stored a second time as a fallback.
_UNSEEN = ("del", "moveFrom", "pPr", "Fallback")


def docx_text(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        raise FormatError("it is damaged, or is not a DOCX file")
    with zipfile.ZipFile(path) as archive:
        held = sorted(archive.namelist())
        if not any(name.startswith("word/document") for name in held):
            raise FormatError("it is an archive, but not DOCX: unpack it, or save it as DOCX or CSV")
        names = [name for part in _PARTS for name in held if re.fullmatch(rf"word/{part}\.xml", name)]
        texts = [_text(fromstring(archive.read(name))).strip() for name in names]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(dict.fromkeys(texts)))


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _text(element: Element) -> str:
    name = _name(element)
    if name in _UNSEEN:
        return ""
    if name in _CHARACTERS:
        return _CHARACTERS[name]
    if name == "t":
        return element.text or ""
    if name == "tr":
        cells = (" ".join(_text(cell).split()) for cell in element if _name(cell) in ("tc", "sdt"))
        return " | ".join(cells) + "\n"
    return "".join(map(_text, element)) + ("\n\n" if name in ("p", "tbl") else "")
