"""Which reader a file gets. Each is imported when it is needed, since some are extras and all take time."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from strata.batch._formats import markup, tables
from strata.batch._formats.columns import Columns
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError, open_text

_CSV = (".csv", ".tsv")
_JSONL = (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff", ".bmp", ".heic")
_HEAD_BYTES = 256  # enough for any signature, and for the start of a web page
_WEB_PAGE = (b"<!doctype html", b"<html")
_MAIL = (
    b"received: from ",
    b"received: by ",
    b"return-path:",
    b"delivered-to:",
    b"message-id:",
    b"mime-version:",
)


def may_be_table(path: Path) -> bool:
    return path.suffix.lower() in (*_CSV, *_JSONL, *_WORKBOOKS, ".json", ".parquet", ".mbox")


def read_file(
    path: Path, columns: Columns, encoding: str | None, tower: str | None = None
) -> Iterator[Record]:
    """A file's first bytes count for more than its name. `tower` names the model's, if it can see."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        if not head:
            yield Record()
        elif suffix == ".msg" and head.startswith(_OLD_OFFICE):
            raise FormatError("it is in Outlook's own format: save it as EML, HTML or text")
        elif head.startswith((_OLD_OFFICE, b"{\\rtf")):
            raise FormatError(
                "it is RTF, or an old or encrypted Office file: save it as DOCX, XLSX or PPTX, unencrypted"
            )
        elif head.startswith(b"%PDF-") or suffix == ".pdf":
            from strata.batch._formats.pdf import read_pdf

            yield read_pdf(file, tower)
        elif head.startswith(b"PK\x03\x04") or suffix in (".docx", ".pptx", *_WORKBOOKS):
            yield from _read_archive(file, suffix, columns)
        elif suffix == ".parquet":
            yield from _numbered(tables.parquet_records(file, columns), Record())
        elif suffix in _PICTURES and tower:
            from strata.batch._formats.pictures import read_picture

            yield read_picture(file, tower)
        elif suffix in _PICTURES:
            raise FormatError(
                "it is a picture, and the model reads only text: take one that sees, or run OCR first"
            )
        elif suffix == ".mbox":
            from strata.batch._formats.mail import read_mailbox

            yield from _numbered(read_mailbox(path, encoding), Record())
        elif suffix in (".eml", ".mht", ".mhtml") or head.lower().startswith(_MAIL):
            from strata.batch._formats.mail import read_mail

            yield read_mail(file.read(), encoding)
        else:
            is_page = suffix not in (".txt", ".md") and head.lstrip().lower().startswith(_WEB_PAGE)
            yield from _read_text(path, ".html" if is_page else suffix, columns, encoding)


def _read_text(path: Path, suffix: str, columns: Columns, encoding: str | None) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        whole = Record(encoding=file.encoding)
        if suffix in (*_CSV, *_JSONL):
            read = tables.csv_records if suffix in _CSV else tables.jsonl_records
            yield from _numbered(read(file, columns), whole)
            return
        whole.text = file.read().removeprefix("\ufeff")
    if suffix == ".json" and (rows := tables.json_rows(whole.text, columns)) is not None:
        yield from _numbered(tables.object_records(rows, columns), whole)
    elif suffix in (".html", ".htm", ".xhtml"):
        from strata.batch._formats.html import read_html

        page = read_html(whole.text)
        page.encoding = whole.encoding
        yield page
    else:
        yield whole


def _read_archive(file: BinaryIO, suffix: str, columns: Columns) -> Iterator[Record]:
    if not zipfile.is_zipfile(file):
        raise FormatError(f"it is damaged, or is not a {suffix[1:].upper() or 'ZIP'} file")
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if any(name.startswith("word/") for name in names):
            from strata.batch._formats.docx import read_docx

            yield read_docx(archive)
        elif "ppt/presentation.xml" in names:
            from strata.batch._formats.slides import read_slides

            yield read_slides(file)
        elif "xl/workbook.xml" in names:
            yield from _read_workbook(file, columns)
        elif "mimetype" in names or "xl/workbook.bin" in names:
            raise FormatError("strata does not read this kind of file: save it as DOCX, XLSX, PPTX or PDF")
        else:
            raise FormatError("it is an archive: unpack it")


def _read_workbook(file: BinaryIO, columns: Columns) -> Iterator[Record]:
    from strata.batch._formats.workbook import read_sheets

    whole = Record()
    sheets = read_sheets(file, whole)
    if (records := tables.sheet_records(sheets, columns, whole)) is not None:
        yield from _numbered(records, whole)
    else:
        whole.text = "\n\n".join(
            f"[Sheet {name}]\n{markup.table(rows)}" for name, rows in sheets.items() if rows
        )
        yield whole


def _numbered(records: Iterable[Record], whole: Record) -> Iterator[Record]:
    """Each row also gets what is known of the `whole` file."""
    number = 0
    for number, record in enumerate(records, 1):
        record.number = number
        record.encoding = record.encoding or whole.encoding
        record.left_out = record.left_out or whole.left_out
        yield record
    if not number:
        raise FormatError("the file has no rows")
