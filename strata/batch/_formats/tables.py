"""Files that hold a document on each row: CSV and JSONL."""

import csv
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from strata.batch._formats.text import FormatError, open_text

_CSV = (".csv", ".tsv")
_JSONL = (".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 50  # lines


class Record(NamedTuple):
    id: str | None = None
    text: str = ""
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Columns:
    text: str
    id: str | None  # None: the column "id", if there is one

    def locate(self, names: Sequence[str]) -> tuple[int, int | None]:
        text = _find(names, self.text)
        id = _find(names, self.id or "id")
        if text is None:
            raise _missing(self.text, names, "text")
        if id is None and self.id is not None:
            raise _missing(self.id, names, "id")
        return text, id


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (*_CSV, *_JSONL)


def records(path: Path, columns: Columns, encoding: str | None) -> Iterator[Record]:
    """One for each row that is not blank. A `FormatError` means that the rest cannot be read."""
    with open_text(path, encoding) as file:
        yield from (_csv_records if path.suffix.lower() in _CSV else _jsonl_records)(file, columns)


def _fold(name: str) -> str:
    return " ".join(name.strip("\ufeff").split()).casefold()


def _find(names: Sequence[str], wanted: str) -> int | None:
    found = [at for at, name in enumerate(names) if name == wanted] or [
        at for at, name in enumerate(names) if _fold(name) == _fold(wanted)
    ]
    if len(found) > 1:
        raise FormatError(f"{len(found)} columns are named {wanted!r}: rename all but one")
    return found[0] if found else None


def _missing(wanted: str, names: Sequence[str], role: str) -> FormatError:
    return FormatError(
        f"there is no column {wanted!r} among {list(names)!r:.300}: "
        f"name one with --{role}-column, or Files({role}_column=...)"
    )


def _jsonl_records(file: TextIO, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if not (line := line.lstrip("\ufeff").strip().rstrip("\x1a")):
            continue
        try:
            yield _json_record(json.loads(line, strict=False), columns)
        except json.JSONDecodeError as error:
            yield Record(error=f"line {number} is not JSON: {error.msg}, at column {error.colno}")
        except (FormatError, ValueError, RecursionError) as error:
            yield Record(error=f"line {number}: {error}")


def _json_record(fields: Any, columns: Columns) -> Record:
    if not isinstance(fields, dict):
        raise FormatError("it is not a JSON object")
    values = list(fields.values())
    text, id = (None if at is None else values[at] for at in columns.locate(list(fields)))
    if not isinstance(text, str | None):
        raise FormatError(f"{columns.text!r} should be a string, not {text!r:.40}")
    return Record(None if id is None else str(id).strip(), text or "")


def _rows(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _width(row: Sequence[str]) -> int:
    """Without the empty cells that spreadsheets pad rows with."""
    return max((at for at, cell in enumerate(row, 1) if cell.strip(" \t\n\x1a\xa0")), default=0)


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first row that names the text column: how many lines end with it, its delimiter and its cells."""
    rows = []
    for delimiter in _DELIMITERS:
        reader = _rows(lines, delimiter, strict=False)
        rows += [(reader.line_num, delimiter, row) for row in reader]
    rows.sort(key=lambda each: (each[0], -len(each[2])))
    for end, delimiter, row in rows:
        if _fold(columns.text) in map(_fold, row):
            # With one column there is nothing to delimit, and a comma is part of the text.
            return end, delimiter if len(row) > 1 else _NO_DELIMITER, row
    likeliest = next((row for _, _, row in rows if _width(row) > 1), rows[0][2])
    raise _missing(columns.text, likeliest, "text")


def _csv_records(file: TextIO, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)  # this is for the whole process, which is ours
    lines = list(itertools.islice(file, _HEADER_WITHIN))
    if not lines:
        return
    skipped, delimiter, header = _find_header(lines, columns)
    text, id = columns.locate(header)
    reader = _rows(itertools.chain(lines[skipped:], file), delimiter, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            cells = row + [""] * (len(header) - len(row))
            if _width(row) > len(header):
                yield Record(
                    error=f"line {line} has {_width(row)} cells and the header {len(header)}: "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            elif _width(row) and list(map(_fold, cells)) != list(map(_fold, header)):
                yield Record(None if id is None else cells[id].strip(), cells[text])
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"the quotes on line {line} do not pair up ({error}): the rest is unread") from None
