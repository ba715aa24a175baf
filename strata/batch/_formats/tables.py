"""Files that hold a document on each row. A `FormatError` means that the rest cannot be read."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TextIO

from strata.batch._formats.columns import Columns, fold, missing, record_of
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_LONGEST_FIELD = 2**31 - 1  # characters; the most that Windows takes
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN = 50  # lines
_PARQUET_ROWS = 256  # at a time, since each may hold a whole document


def object_records(objects: Iterable[Any], columns: Columns) -> Iterator[Record]:
    for number, fields in enumerate(objects, 1):
        try:
            yield Record(fields) if isinstance(fields, str) else record_of(fields, columns)
        except FormatError as error:
            yield Record(error=f"row {number}: {error}")


def json_rows(text: str, columns: Columns) -> list[Any] | None:
    """None unless it is an array of documents. Any other JSON is one document, as it is written."""
    try:
        rows = json.loads(text.lstrip("\ufeff"), strict=False)
    except ValueError as error:
        if text.lstrip("\ufeff \t\n").startswith("[") or not columns.are_default():
            raise FormatError(f"it is not JSON: {error}") from None
        return None
    if not isinstance(rows, list):
        return None
    named = not columns.are_default() or any(
        isinstance(row, dict) and columns.are_in(list(row)) for row in rows
    )
    return rows if named or all(isinstance(row, str) for row in rows) else None


def jsonl_records(file: TextIO, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        if not (line := line.lstrip("\ufeff").strip().rstrip("\x1a")):
            continue
        try:
            yield record_of(json.loads(line, strict=False), columns)
        except json.JSONDecodeError as error:
            yield Record(error=f"line {number} is not JSON: {error.msg}, at column {error.colno}")
        except (FormatError, ValueError, RecursionError) as error:
            yield Record(error=f"line {number}: {error}")


def parquet_records(file: BinaryIO, columns: Columns) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    # Arrow's own allocator reserves gigabytes of addresses, which would count against the limit on memory.
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
    columns.locate(table.schema_arrow.names)
    batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
    return object_records((row for batch in batches for row in batch.to_pylist()), columns)


def sheet_records(
    sheets: Mapping[str, list[list[str]]], columns: Columns, whole: Record
) -> list[Record] | None:
    """None if no sheet is a table of documents. Those that are not are counted in `whole`."""
    starts = {}
    for name, rows in sheets.items():
        headers = (at for at, row in enumerate(rows[:_HEADER_WITHIN]) if columns.are_in(row))
        if (start := next(headers, None)) is not None:
            starts[name] = start
    if not starts:
        if columns.are_default():
            return None
        likeliest = next((row for rows in sheets.values() for row in rows if _width(row) > 1), [])
        raise missing(columns.text[0], likeliest, "text")
    whole.left_out["sheets without the text column"] += sum(map(bool, sheets.values())) - len(starts)
    records = []
    for name, start in starts.items():
        header = columns.locate(sheets[name][start])
        for row in sheets[name][start + 1 :]:
            record = header.record(row)
            if len(starts) > 1 and record.id:  # each sheet may count from 1
                record.id = f"{name}:{record.id}"
            records.append(record)
    return records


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
        if columns.are_in(row):
            # With one column there is nothing to delimit, and a comma is part of the text.
            return end, delimiter if len(row) > 1 else _NO_DELIMITER, row
    likeliest = next((row for _, _, row in rows if _width(row) > 1), rows[0][2])
    raise missing(columns.text[0], likeliest, "text")


def csv_records(file: TextIO, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_FIELD)  # this is for the whole process, which is ours
    lines = list(itertools.islice(file, _HEADER_WITHIN))
    if not lines:
        return
    skipped, delimiter, header = _find_header(lines, columns)
    located = columns.locate(header)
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
            elif _width(row) and list(map(fold, cells)) != list(map(fold, header)):
                yield located.record(cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"the quotes on line {line} do not pair up ({error}): the rest is unread") from None
