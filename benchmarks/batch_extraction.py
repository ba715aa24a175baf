"""Ten times the pages: the CPU time of turning a file into text, without that of starting the reader."""

import argparse
import resource
import tempfile
import zipfile
from functools import partial
from pathlib import Path

from common import Row, alternate, print_table

import strata

LINES = 40  # on a page
LINE = "The supplier delivers the goods of order {} within fourteen days."


def write_pdf(path: Path, lines: list[str]) -> None:
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(str(path))
    for number, line in enumerate(lines, 1):
        canvas.drawString(72, 780 - 14 * ((number - 1) % LINES), line)
        if number % LINES == 0:
            canvas.showPage()
    canvas.save()


def write_docx(path: Path, lines: list[str]) -> None:
    clause = '<p><pPr><numPr><numId val="1"/></numPr></pPr><r><t>{}</t></r></p>'
    level = '<lvl ilvl="0"><start val="1"/><lvlText val="%1."/></lvl>'
    lists = (
        f'<abstractNum abstractNumId="0">{level}</abstractNum><num numId="1"><abstractNumId val="0"/></num>'
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", f"<body>{''.join(map(clause.format, lines))}</body>")
        archive.writestr("word/numbering.xml", f"<numbering>{lists}</numbering>")


def write_html(path: Path, lines: list[str]) -> None:
    items = "".join(f"<li>{line} <b class=old>9</b>" for line in lines)
    path.write_text(f"<style>li .old {{ text-decoration: line-through }}</style><ol>{items}</ol>")


def write_xlsx(path: Path, lines: list[str]) -> None:
    import xlsxwriter

    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(lines):
            sheet.write_row(number, 0, [number, line])


def write_pptx(path: Path, lines: list[str]) -> None:
    import pptx

    deck = pptx.Presentation()
    for start in range(0, len(lines), LINES):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.placeholders[1].text = "\n".join(lines[start : start + LINES])
    deck.save(str(path))


# With enough pages to take about as long as starting the reader does.
FORMATS = {
    "pdf": (write_pdf, 20),
    "docx": (write_docx, 200),
    "html": (write_html, 200),
    "xlsx": (write_xlsx, 200),
    "pptx": (write_pptx, 100),
}


def cpu_seconds(path: Path) -> float:
    """Of the child process that reads it."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    strata.batch.read(path)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure(suffix: str, rounds: int, folder: Path) -> Row:
    write, pages = FORMATS[suffix]
    runs = []
    for count in (1, 1 + pages, 1 + 10 * pages):
        path = folder / f"{count}.{suffix}"
        write(path, [LINE.format(number) for number in range(count * LINES)])
        runs.append(partial(cpu_seconds, path))
    one, few, many = map(min, alternate(rounds, *runs))
    note = f"{many - one:.2f} against {few - one:.2f} s, after {one:.2f} s for the first page"
    return Row(f"{suffix}: ten times {pages} pages", [(many - one) / (few - one)], "x", 12, None, True, note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of which the quickest counts")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_table(measure(suffix, arguments.rounds, Path(folder)) for suffix in arguments.formats)


if __name__ == "__main__":
    main()
