"""From a table's row to a document."""

import datetime
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_USUAL_TEXT = "text"


def fold(name: str) -> str:
    return " ".join(name.strip("\ufeff").split()).casefold()


@dataclass(frozen=True, slots=True)
class Columns:
    """Which columns matter. `asked` are the names that questions have in braces, and need not exist."""

    text: Sequence[str]
    id: str | None  # None: the column "id", if there is one
    asked: Sequence[str] = ()

    def are_default(self) -> bool:
        return list(self.text) == [_USUAL_TEXT] and self.id is None

    def are_in(self, names: Sequence[str]) -> bool:
        """Whether `names` is the header of a table of documents."""
        return fold(self.text[0]) in map(fold, names) or self._asks_only(names)

    def _asks_only(self, names: Sequence[str]) -> bool:
        """A table needs no text if the questions take all that they need from its columns."""
        folded = set(map(fold, names))
        has_no_text = list(self.text) == [_USUAL_TEXT] and _USUAL_TEXT not in folded
        return has_no_text and any(fold(name) in folded for name in self.asked)

    def locate(self, names: Sequence[str]) -> "Header":
        texts = [] if self._asks_only(names) else [_need(names, each, "text") for each in self.text]
        id = _find(names, "id") if self.id is None else _need(names, self.id, "id")
        asked = {name: at for name in self.asked if (at := _find(names, name)) is not None}
        return Header(_distinct(names), texts, id, asked)


@dataclass(frozen=True, slots=True)
class Header:
    names: list[str]
    texts: list[int]
    id: int | None
    asked: dict[str, int]

    def record(self, row: Sequence[Any]) -> Record:
        cells = [*map(_plain, row), *[None] * (len(self.names) - len(row))]
        if len(self.texts) == 1:
            text = cells[self.texts[0]]
            if not isinstance(text, str | None):
                raise FormatError(f"{self.names[self.texts[0]]!r} should be a string, not {text!r:.40}")
        else:
            shown = {self.names[at]: _as_text(cells[at]) for at in self.texts}
            text = "\n\n".join(f"{name}: {each}" for name, each in shown.items() if each.strip())
        carried = {
            name: cells[at]
            for at, name in enumerate(self.names)
            if at not in self.texts and at != self.id and (name or cells[at])
        }
        id = None if self.id is None else _as_text(cells[self.id]).strip()
        values = {name: _as_text(cells[at]) for name, at in self.asked.items()}
        return Record(text or "", id=id or None, columns=carried, values=values, needs_no_text=not self.texts)


def record_of(fields: Any, columns: Columns) -> Record:
    """For a row that names its own cells."""
    if not isinstance(fields, Mapping):
        raise FormatError("it is not a JSON object")
    return columns.locate(list(map(str, fields))).record(list(fields.values()))


def missing(wanted: str, names: Sequence[str], role: str) -> FormatError:
    return FormatError(
        f"there is no column {wanted!r} among {list(names)!r:.300}: "
        f"name one with --{role}-column, or Files({role}_column=...)"
    )


def _need(names: Sequence[str], wanted: str, role: str) -> int:
    at = _find(names, wanted)
    if at is None:
        raise missing(wanted, names, role)
    return at


def _find(names: Sequence[str], wanted: str) -> int | None:
    found = [at for at, name in enumerate(names) if name == wanted] or [
        at for at, name in enumerate(names) if fold(name) == fold(wanted)
    ]
    if len(found) > 1:
        raise FormatError(f"{len(found)} columns are named {wanted!r}: rename all but one")
    return found[0] if found else None


def _distinct(names: Sequence[str]) -> list[str]:
    """A name that comes again gets its column's number, so that neither cell is lost."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name.strip("\ufeff \t")
        while name in found:
            name = f"{name} ({number})"
        found[name] = None
    return list(found)


def _plain(value: Any) -> Any:
    """As JSON can hold it. Bytes, such as a picture's, are not carried."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return None if isinstance(value, bytes) else str(value)


def _as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of integers with gaps
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)
