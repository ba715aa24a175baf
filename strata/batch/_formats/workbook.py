"""The cells of an Excel file, as its sheets show them."""

import datetime
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.utils.escape import unescape

from strata.batch._formats import markup
from strata.batch._formats.markup import Look
from strata.batch._formats.record import Record

# Programs that write a workbook without computing it leave formulas like this.
_NO_RESULT = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_DIGITS = re.compile(r"[#0?][#0?,]*(?:\.[#0?]+)?")
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')

Sheet = list[list[str]]


def read_sheets(file: BinaryIO, record: Record) -> dict[str, Sheet]:
    """The rows that are not empty, by the sheet's name. What is hidden is counted in `record`."""
    book = openpyxl.load_workbook(file, data_only=True, rich_text=True, keep_links=False)
    formulas = openpyxl.load_workbook(file, keep_links=False) if _lacks_results(file) else None
    sheets = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheets[sheet.title] = list(_rows(sheet, formulas and formulas[sheet.title], record))
        else:
            record.left_out["hidden sheets"] += 1
    return sheets


def _lacks_results(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
        return any(_NO_RESULT.search(archive.read(name)) for name in names)


def _rows(sheet: Any, formulas: Any, record: Record) -> Iterator[list[str]]:
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    for (row, column), cell in sheet._cells.items():  # `iter_rows` would make a cell of every gap
        if cell.value is not None:
            texts[row][column] = _shown(cell)
        elif formulas and cell.data_type == "n" and formulas.cell(row, column).data_type == "f":
            texts[row][column] = f"[not computed: {formulas.cell(row, column).value}]"
            record.left_out["results of formulas"] += 1
        record.left_out["comments"] += cell.comment is not None
    for merged in sheet.merged_cells.ranges:
        first = texts[merged.min_row]
        is_title = merged.min_row == merged.max_row and len(first) == 1
        if merged.min_col in first and not is_title:
            for row, column in merged.cells:
                texts[row][column] = first[merged.min_col]
    hidden = {
        n for each in sheet.column_dimensions.values() if each.hidden for n in range(each.min, each.max + 1)
    }
    used = {column for cells in texts.values() for column in cells}
    record.left_out["hidden columns"] += len(used & hidden)
    record.left_out["pictures and charts"] += len(sheet._images) + len(sheet._charts)
    columns = sorted(used - hidden)
    for row in sorted(texts):
        if texts[row] and sheet.row_dimensions[row].hidden:
            record.left_out["hidden rows"] += 1
        elif texts[row]:
            yield [texts[row].get(column, "") for column in columns]


def _look(font: Any) -> Look:
    return Look(bool(font.strike), font.vertAlign == "superscript", font.vertAlign == "subscript")


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, CellRichText):
        return markup.joined(
            (unescape(str(each)), _look(each.font if isinstance(each, TextBlock) else cell.font))
            for each in value
        )
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = _number(value, cell.number_format)
    elif isinstance(value, datetime.datetime):
        text = value.isoformat(" ").removesuffix(" 00:00:00")
    elif isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        text = f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    else:
        text = markup.in_font(unescape(str(value)), cell.font.name or "")
    return markup.marked(text, _look(cell.font))


def _digits(value: float) -> str:
    """Excel keeps 15. A longer integer is some other program's, and most likely an id."""
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _number(value: float, pattern: str) -> str:
    """With the format's percent sign, currency, unit and leading zeros. No digit is rounded away."""
    section = pattern.partition(";")[0]
    masked = _LITERAL.sub(lambda found: " " * len(found[0]), section)
    places = list(_DIGITS.finditer(masked))
    if len(places) != 1 or re.search(r"[Ee/]|,\s*$", masked):  # general, scientific, a fraction, or thousands
        return _digits(value)
    digits = _digits(abs(value) * (100 if "%" in masked else 1))
    whole, _, decimals = digits.partition(".")
    if "e" not in digits:
        least_whole, _, least_decimals = places[0][0].partition(".")
        decimals = decimals.ljust(least_decimals.count("0"), "0")
        digits = whole.zfill(least_whole.count("0")) + (f".{decimals}" if decimals else "")
    before, after = (
        _LITERAL.sub(lambda found: found[1] or found[2] or found[3] or "", each)
        for each in (section[: places[0].start()], section[places[0].end() :])
    )
    return ("-" if value < 0 else "") + f"{before}{digits}{after}".strip()
