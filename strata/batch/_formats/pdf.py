"""The text of a PDF, page by page."""

from collections import Counter
from contextlib import closing
from typing import BinaryIO

import pypdfium2
from pypdfium2 import raw

from strata.batch._formats.pdf_page import Page
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_DOTS_AN_INCH = 150  # at which the small print of a contract is still sharp
_POINTS_AN_INCH = 72
_LONGEST_SIDE = 2048  # pixels; no tower takes more, so a poster is drawn smaller


def read_pdf(file: BinaryIO, tower: str | None = None) -> Record:
    """With a `tower`, a page whose text cannot be read is shown as a picture."""
    with closing(_open(file)) as document:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise FormatError("it is an XFA form, which only Adobe's programs show: print it to a new PDF")
        document.init_forms()
        record = Record()
        record.left_out["attachments"] += document.count_attachments()
        pages = []
        scanned = []
        bare = 0
        for number in range(1, len(document) + 1):
            with closing(document[number - 1]) as opened:
                left_out = Counter(record.left_out)
                page = Page(opened, record)
                if tower and (
                    page.is_scan or page.is_garbled or (not page.text and any(opened.get_objects()))
                ):
                    record.left_out = left_out
                    pages.append(f"[Page {number}]\n{_as_picture(opened, record, tower)}")
                    continue
            if page.is_garbled:
                raise FormatError(
                    f"the fonts on page {number} do not say which letters they draw: run OCR first"
                )
            if page.is_scan:
                scanned.append(number)
                pages.append(f"[Page {number} is a picture, and only this of it could be read:]\n{page.text}")
            elif page.text:
                pages.append(f"[Page {number}]\n{page.text}")
            else:
                bare += 1
                pages.append(f"[Page {number} has no text.]")
    if 2 * len(scanned) >= len(pages) > 0:
        raise FormatError(f"{len(scanned)} of its {len(pages)} pages are scanned or pictures: run OCR first")
    if 2 * (bare + len(scanned)) > len(pages) and not record.pictures:
        count = bare + len(scanned)
        raise FormatError(f"{count} of its {len(pages)} pages have no text: if it is scanned, run OCR first")
    record.left_out["scanned pages"] += len(scanned)
    record.text = "\n\n".join(pages)
    return record


def _as_picture(page: pypdfium2.PdfPage, record: Record, tower: str) -> str:
    from strata.batch._formats.pictures import add_page

    scale = min(_DOTS_AN_INCH / _POINTS_AN_INCH, _LONGEST_SIDE / max(page.get_size()))
    return add_page(record, page.render(scale=scale).to_pil().convert("RGB"), tower)


def _open(file: BinaryIO) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise FormatError("the PDF needs a password") from None
        raise
