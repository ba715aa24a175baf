"""From bytes to text."""

import codecs
from pathlib import Path
from typing import TextIO

import chardet

_SAMPLE_BYTES = 32 << 20  # all of nearly any file, and yet a huge table need not fit in memory
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class FormatError(Exception):
    """Why a file cannot be read, in words for the user."""


def encoding_of(data: bytes, named: str | None) -> str:
    if named and not data.startswith(_BOMS):
        return named
    found = chardet.detect(data, max_bytes=_SAMPLE_BYTES, compat_names=False)
    if found["encoding"] is None:
        raise FormatError(f"it is not text, or any kind of document that strata reads ({found['mime_type']})")
    return found["encoding"]


def open_text(path: Path, named: str | None) -> TextIO:
    """With every line end as a newline."""
    with path.open("rb") as file:
        sample = file.read(min(path.stat().st_size, _SAMPLE_BYTES) + 1)
    return path.open(encoding=encoding_of(sample, named))
