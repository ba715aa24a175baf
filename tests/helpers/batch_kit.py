"""What the tests of batch jobs share."""

import json
import re
import zipfile

from strata.batch import Document, Question
from strata.testing import scripted_model

# The small trained model answers these whatever the document, since they leave it no way to ramble.
QUESTIONS = {
    "kind": Question("Is it code?", choices=["yes", "no", "hard to say"]),
    "name": Question("Name it.", schema={"type": "string", "maxLength": 12}),
}


def documents(count, lines=8):
    return [
        Document(f"d{n}", "\n".join(f"def f{n}_{line}(x): return x * {n + line}" for line in range(lines)))
        for n in range(count)
    ]


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def pairs(rows):
    return [(row["document"], row["question"]) for row in rows]


def replying(reply, **options):
    """A scripted model that gives `reply(material, question)` to each request."""

    def replies():
        while True:
            material, _, question = model.requests[-1].messages[-1]["content"].rpartition("\n\nQuestion: ")
            yield reply(material, question)

    model = scripted_model(replies(), **options)
    return model


def text_in(material):
    return re.search(r"<document>\n(.*)\n</document>", material, re.DOTALL)[1]


def write_docx(path, body, **parts):
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            archive.writestr(f"word/{name}.xml", f"<w:{name} {namespace}>{xml}</w:{name}>")


def write_pdf(path, pages, password=None):
    """Each page is a line of text, or a function that draws on a ReportLab canvas."""
    from reportlab.lib.pdfencrypt import StandardEncryption
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(str(path), encrypt=None if password is None else StandardEncryption(password, "owner"))
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            canvas.drawString(72, 700, page)
        canvas.showPage()
    canvas.save()
