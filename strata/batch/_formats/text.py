"""Opening a text file whose encoding nobody has stated.

General detectors always give an answer, and on mostly ASCII text it is often wrong. Among four encodings the
bytes nearly always settle it, and where they do not, the user is asked.
"""

import codecs
import re
from pathlib import Path
from typing import TextIO

_HEAD_BYTES = 4096  # enough to tell text from other data
_SAMPLE_BYTES = 1 << 20  # enough to settle the encoding, without reading a huge file into memory
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # it begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")
_ADVICE = "name the encoding with --encoding, or Files(encoding=...)"


class FormatError(Exception):
    """Why a file cannot be read, in words for the user."""


def open_text(path: Path, encoding: str | None, declared: str | None = None) -> TextIO:
    """With every line end as a newline. A BOM overrules `encoding`; `declared` serves if it is not UTF-8."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
    return path.open(encoding=marked or encoding or _wide(head) or _narrow(_sample(path), declared))


def _wide(head: bytes) -> str | None:
    """UTF-16 without a BOM has zeros on one side of its pairs of bytes."""
    even = head[::2].count(0)
    odd = head[1::2].count(0)
    # Text has far more on one side than on the other, and more than the odd stray zero.
    if max(even, odd) > max(4 * min(even, odd), len(head) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(_CONTROLS.findall(head)) > max(1, len(head) // 64):  # random bytes have five times as many
        raise FormatError(f"it is not text, HTML, DOCX or PDF; if it is text, {_ADVICE}")
    return None


def _sample(path: Path) -> bytes:
    """The first lines that are not ASCII, wherever in the file they are."""
    sample = bytearray()
    with path.open(encoding="latin-1") as file:
        while len(sample) < _SAMPLE_BYTES and (line := file.readline()):
            if not line.isascii():
                sample += line.encode("latin-1")
    return bytes(sample)


def _decoded(sample: bytes, encoding: str) -> str | None:
    try:
        return sample.decode(encoding)
    except (UnicodeError, LookupError):
        return None


def _narrow(sample: bytes, declared: str | None) -> str:
    if _decoded(sample, "utf-8") is not None:
        return "utf-8"
    if declared and _decoded(sample, declared) is not None:
        return declared
    patched = sample.decode(errors="replace")
    broken = patched.count("\ufffd")
    not_ascii = len(patched) - len(patched.encode("ascii", "ignore"))
    if not_ascii > 3 * broken:  # other encodings rarely form valid UTF-8 by chance
        near = patched[max(0, patched.index("\ufffd") - 20) :][:40]
        raise FormatError(f"it is mostly UTF-8, but not near {near!r}: repair that, or {_ADVICE}")
    chinese = _decoded(sample, "gb18030")
    western = _decoded(sample, "cp1252")
    if chinese is None and western is None:
        raise FormatError(f"it is not UTF-8, UTF-16, GB18030 or Windows-1252: {_ADVICE}")
    if chinese is None or western is None:
        return "gb18030" if western is None else "cp1252"

    likely, unlikely = _weigh_as_chinese(chinese)
    if likely > 2 * unlikely:
        return "gb18030"
    if unlikely and not likely:
        return "cp1252"
    start = max(0, len(western.encode("ascii", "replace").partition(b"?")[0]) - 15)
    raise FormatError(
        f"it could be GB18030 ({chinese[start : start + 30]!r}) "
        f"or Windows-1252 ({western[start : start + 30]!r}): {_ADVICE}"
    )


def _weigh_as_chinese(text: str) -> tuple[int, int]:
    """Counts the runs that look meant, and those that look like accented letters taken for rare hanzi."""
    likely = unlikely = 0
    for run in re.finditer(r"(?<=[A-Za-z])([\u4e00-\u9fff])(?![^\0-\x7f])|[^\0-\x7f]+", text):
        if not any(map(_is_common, run[0])):
            unlikely += 1
        elif not run[1]:  # one hanzi at the end of Latin letters could be either
            likely += 1
    return likely, unlikely


def _is_common(character: str) -> bool:
    """GB 2312's symbols and first level of hanzi, and codes of four bytes, which are rarely an accident."""
    code = character.encode("gb18030")
    return len(code) == 4 or (0xA1 <= code[0] <= 0xD7 and not 0xAA <= code[0] <= 0xAF and code[1] >= 0xA1)
