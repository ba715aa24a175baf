"""What a job reads: documents, and the files and tables that hold them."""

import codecs
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from strata._support.arguments import check_number
from strata._support.sizes import parse_bytes
from strata.batch._frames import Frame, is_table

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


class Files:
    """Files, folders and globs, with the way to read them. A bare path is read with these defaults.

    Args:
        text_column: in a table, the column that holds the documents, or a list of columns.
        id_column: the column that names them. None: "id" if there is one, or else the path and a number.
        encoding: for files without a BOM. None: it is detected from their bytes.
        timeout: the most seconds for extracting one document.
        memory: the most memory for that.
    """

    def __init__(
        self,
        *paths: str | os.PathLike[str],
        text_column: str | Sequence[str] = "text",
        id_column: str | None = None,
        encoding: str | None = None,
        timeout: float = 120,
        memory: int | str = "2GiB",
    ) -> None:
        try:
            encoding = None if encoding is None else codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"there is no encoding named {encoding!r}") from None
        self._paths = [os.fsdecode(path) for path in paths]
        self._settings = {
            "text_columns": _text_columns(text_column, id_column),
            "id_column": id_column,
            "encoding": encoding,
            "timeout": check_number("timeout", timeout, float, *_TIMEOUTS),
            "memory": check_number("memory", parse_bytes("memory", memory, 0), int, 1, float("inf")),
        }


class Table:
    """A pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset, with a document on each row.

    A bare one is read with these defaults. The arguments are as for `Files`.
    """

    def __init__(
        self, table: Any, *, text_column: str | Sequence[str] = "text", id_column: str | None = None
    ) -> None:
        if not is_table(table):
            raise TypeError(
                f"a Table needs a DataFrame, an Arrow table or a Dataset, not {type(table).__name__}"
            )
        self._table = table
        self._text_columns = _text_columns(text_column, id_column)
        self._id_column = id_column


def _text_columns(text_column: str | Sequence[str], id_column: str | None) -> list[str]:
    names: list[Any] = list(text_column) if isinstance(text_column, list | tuple) else [text_column]
    if not names or not all(isinstance(name, str) for name in names) or not isinstance(id_column, str | None):
        raise TypeError("id_column must be a string, and text_column a string or a list of them")
    return names


Source: TypeAlias = Document | Files | Table | Frame | str | os.PathLike[str]
Sources: TypeAlias = Source | Iterable[Source]
