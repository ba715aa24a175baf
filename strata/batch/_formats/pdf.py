"""The text layer of a PDF."""

from pathlib import Path

from strata.batch._formats.text import FormatError


def pdf_text(path: Path) -> str:
    try:
        from pypdf import PdfReader
    except ModuleNotFoundError:
        raise FormatError("reading PDF needs pypdf: run `pip install 'strata-llm[pdf]'`") from None

    with path.open("rb") as file:
        reader = PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):
            raise FormatError("the PDF needs a password")
        pages = [page.extract_text().strip() for page in reader.pages]
    bare = pages.count("")
    if 2 * bare > len(pages):
        raise FormatError(f"{bare} of its {len(pages)} pages have no text: if it is scanned, run OCR first")
    return "\n\n".join(text or f"[Page {number} has no text.]" for number, text in enumerate(pages, 1))
