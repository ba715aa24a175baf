"""Writing a table as CSV, XLSX or Parquet. No cell becomes a formula."""

import csv
import itertools
import json
import re
from pathlib import Path
from typing import Any

from strata.batch._results import Grid

# A spreadsheet that expects another delimiter also starts a cell after a semicolon, a tab or a line end.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"\0]*+[-+=@\uff0b\uff0d\uff1d\uff20])|^(?=[\t\r])""")
_EXCEL_CHARACTERS = 32_767  # in a cell
_EXCEL_ROWS = 1_048_576  # in a sheet
_EXCEL_COLUMNS = 16_384
_EXCEL_INTEGER = 10**15  # a larger one would lose digits
_EXACT_FLOAT = 2**53
_LARGEST_INTEGER = 2**63
_CUT = " [cut here: the JSONL file has it all]"
_PARQUET_ROWS = 4096  # in a row group, which is held in memory


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a file's name may hold lone surrogates


def csv_cell(value: object) -> str:
    if value is None:
        return ""
    return _text(value) if isinstance(value, int | float) else _FORMULA.sub("'", _text(value))


def write_csv(grid: Grid, path: Path) -> None:
    # Without the BOM, Excel does not take it for UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            map(csv_cell, line) for line in itertools.chain([grid.header], grid.lines())
        )


def write_xlsx(grid: Grid, path: Path) -> None:
    """Lines beyond what one sheet holds go on further sheets."""
    import xlsxwriter

    if len(grid.header) > _EXCEL_COLUMNS:
        raise ValueError(f"Excel has no room for {len(grid.header):,} columns: write CSV, or the long layout")
    with (
        path.open("wb") as file,
        xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True}) as book,
    ):
        sheet = _add_sheet(book, grid.header)
        for number, line in enumerate(grid.lines()):
            row = number % (_EXCEL_ROWS - 1) + 1
            if number and row == 1:
                sheet = _add_sheet(book, grid.header)
            for column, value in enumerate(line):
                _write_cell(sheet, row, column, value)


def _add_sheet(book: Any, header: list[str]) -> Any:
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 1)
    for column, name in enumerate(header):
        _write_cell(sheet, 0, column, name)
    return sheet


def _write_cell(sheet: Any, row: int, column: int, value: object) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float) and abs(value) < _EXCEL_INTEGER:
        sheet.write_number(row, column, value)
    elif value is not None:
        text = _text(value)
        if text.startswith("<r>"):  # XlsxWriter would take it for its own markup, and copy it into the XML
            text = f" {text}"
        if len(text) > _EXCEL_CHARACTERS:
            text = text[: _EXCEL_CHARACTERS - len(_CUT)] + _CUT
        sheet.write_string(row, column, text)


def write_parquet(grid: Grid, path: Path) -> None:
    """A column of mixed kinds, lists or objects is text."""
    import pyarrow
    import pyarrow.parquet

    kinds: list[set[str]] = [set() for _ in grid.header]
    for line in grid.lines():
        for found, value in zip(kinds, line, strict=True):
            if value is not None:
                found.add(_kind(value))
    types = list(map(_arrow_type, kinds))
    schema = pyarrow.schema(list(zip(map(_text, grid.header), types, strict=True)))
    lines = grid.lines()
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch := list(itertools.islice(lines, _PARQUET_ROWS)):
            columns = [
                [_text(value) if kind == "string" and value is not None else value for value in column]
                for kind, column in zip(types, zip(*batch, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _kind(value: object) -> str:
    if type(value) is int and abs(value) >= _EXACT_FLOAT:
        return "long" if abs(value) < _LARGEST_INTEGER else "str"
    return type(value).__name__


def _arrow_type(kinds: set[str]) -> str:
    for name, allowed in (("bool", {"bool"}), ("int64", {"int", "long"}), ("double", {"int", "float"})):
        if kinds and kinds <= allowed:
            return name
    return "string"
