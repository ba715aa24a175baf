"""From a file's bytes to text. This code runs in the extraction's child process, within its limits."""

from pathlib import Path

from strata.batch._formats.docx import docx_text
from strata.batch._formats.html import html_text
from strata.batch._formats.pdf import pdf_text
from strata.batch._formats.text import FormatError, open_text

__all__ = ["FormatError", "file_text"]

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


def file_text(path: Path, encoding: str | None) -> str:
    """The text of a file that holds one document. Its first bytes count for more than its name."""
    with path.open("rb") as file:
        head = file.read(1024)  # HTML must declare its encoding within this many
    suffix = path.suffix.lower()
    if not head:
        return ""
    if head.startswith((_OLD_OFFICE, b"{\\rtf")):
        raise FormatError("it is RTF, or an old or encrypted Office file: save it as DOCX with no password")
    if head.startswith(b"%PDF-") or suffix == ".pdf":
        return pdf_text(path)
    if head.startswith(b"PK\x03\x04") or suffix == ".docx":
        return docx_text(path)
    if suffix in (".html", ".htm", ".xhtml"):
        return html_text(path, head, encoding)
    with open_text(path, encoding) as text:
        return text.read()
