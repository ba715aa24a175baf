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
    """A page whose text is empty has only a drawing."""
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page = writer.add_blank_page(300, 300)
        content = DecodedStreamObject()
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode() if text else b"0 0 300 300 re f")
        page[NameObject("/Resources")] = names(Font=names(F=font))
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(path)
