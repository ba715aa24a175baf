"""What a job reads: documents, and the files that hold them."""

import codecs
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from strata._support.arguments import check_number
from strata._support.sizes import parse_bytes

_SHOWN = 60  # characters of a document's text in its repr
_TIMEOUTS = (0.001, 1e6)  # seconds; a timer takes 0 for no limit, and cannot take infinity


@dataclass(frozen=True, slots=True, repr=False)
class Document:
    """`id` names it in the rows, so each of a job's documents needs its own."""

    id: str
    text: str

    def __post_init__(self) -> None:
        for name, value in (("id", self.id), ("text", self.text)):
            if not isinstance(value, str):
                raise TypeError(f"a Document's {name} must be a string, not {type(value).__name__}")

    def __repr__(self) -> str:
        shown = self.text if len(self.text) <= _SHOWN else self.text[:_SHOWN] + "..."
        return f"Document({self.id!r}, {shown!r})"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A document that could not be read. `origin` is the file that it should have come from, if any."""

    id: str
    error: str
    origin: str | None = None


class Files:
    """Files, folders and globs, with the way to read them. A bare path is read with these defaults.

    Args:
        text_column: in CSV and JSONL, the column that holds the documents.
        id_column: the column that names them. None: "id" if there is one, or else the path and a number.
        encoding: for files without a BOM. None: UTF-8, UTF-16, GB18030 or Windows-1252, by their bytes.
        timeout: the most seconds for extracting one document.
        memory: the most memory for that.
    """

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        text_column: str = "text",
        id_column: str | None = None,
        encoding: str | None = None,
        timeout: float = 120,
        memory: int | str = "2GiB",
    ) -> None:
        if not isinstance(text_column, str) or not isinstance(id_column, str | None):
            raise TypeError("text_column and id_column must be strings")
        try:
            encoding = None if encoding is None else codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"there is no encoding named {encoding!r}") from None
        self._paths = [os.fsdecode(path) for path in paths]
        self._settings = {
            "text_column": text_column,
            "id_column": id_column,
            "encoding": encoding,
            "timeout": check_number("timeout", timeout, float, *_TIMEOUTS),
            "memory": check_number("memory", parse_bytes("memory", memory, 0), int, 1, float("inf")),
        }


Source: TypeAlias = Document | Files | str | os.PathLike[str]
Sources: TypeAlias = Source | Iterable[Source]
