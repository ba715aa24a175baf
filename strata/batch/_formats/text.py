"""From bytes to text."""

import codecs
from pathlib import Path
from typing import TextIO

import chardet

_SAMPLE_BYTES = 32 << 20  # all of nearly any file, and yet a huge table need not fit in memory
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# One pound sign or apostrophe in a Windows-1252 file is as good a match for many of these as for its own.
_TOO_RARE = (
    *(f"cp{n}" for n in (273, 424, 437, 500, 720, 737, 775, 852, 856, 857, 858, *range(860, 866), 869, 875)),
    *(f"iso8859-{n}" for n in (1, 3, 4, 10, 14, 16)),  # Windows-1252 holds all of the first
    *("cp1006", "cp1026", "cp1140", "hp-roman8", "mac-greek", "mac-iceland", "mac-latin2", "mac-turkish"),
)


class FormatError(Exception):
    """Why a file cannot be read, in words for the user."""


def encoding_of(data: bytes, named: str | None) -> str:
    if named and not data.startswith(_BOMS):
        return named
    found = chardet.detect(data, max_bytes=_SAMPLE_BYTES, compat_names=False, exclude_encodings=_TOO_RARE)
    if found["encoding"] is None:
        raise FormatError(
            f"it is not text, or any kind of document that strata reads ({found['mime_type']}): "
            "if it is text, name its encoding"
        )
    return found["encoding"]


def open_text(path: Path, named: str | None) -> TextIO:
    """With every line end as a newline."""
    with path.open("rb") as file:
        sample = file.read(min(path.stat().st_size, _SAMPLE_BYTES) + 1)
    return path.open(encoding=encoding_of(sample, named))
