"""What a page shows by its looks reaches the model too, in every format."""

import datetime
from email.message import EmailMessage

import pytest
from helpers.batch_kit import write_docx, write_pdf

from strata._cli import main
from strata.batch import Files, read


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(content, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{content}</w:p>"


def clause(text, level=0, listing=1):
    return paragraph(run(text), f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{listing}"/></w:numPr>')


def test_word_numbers_its_clauses(tmp_path):
    levels = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="1"/>'
        f'<w:numFmt w:val="{kind}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for at, (kind, text) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")])
    )
    numbering = (
        f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
        '<w:num w:numId="2"><w:abstractNumId w:val="0"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>'
    )
    styles = (
        '<w:style w:styleId="H"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
        '<w:style w:styleId="Mine"><w:basedOn w:val="H"/></w:style>'
    )
    body = [
        clause("A"),
        clause("B", 1),
        clause("C", 2),
        clause("D", 2),
        paragraph(f"<w:del>{run('Gone')}</w:del>", '<w:pStyle w:val="H"/><w:rPr><w:del/></w:rPr>'),
        paragraph(run("E"), '<w:pStyle w:val="Mine"/>'),
        clause("F", 1),
        clause("G", listing=2),
        clause("H", listing=2),
        clause("I", listing=0),
    ]
    write_docx(tmp_path / "a.docx", "".join(body), numbering=numbering, styles=styles)
    expected = ["1. A", "1.1 B", "(i) C", "(ii) D", "2. E", "2.1 F", "7. G", "8. H", "I"]
    assert read(tmp_path / "a.docx").split("\n\n") == expected


def test_word_shows_strikes_powers_ticks_notes_and_merged_cells(tmp_path):
    def cell(text, properties=""):
        return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(run(text))}</w:tc>"

    tick = "<w:r><w:fldChar><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData></w:fldChar></w:r>"
    box = '<w:r><w:sym w:font="Wingdings" w:char="F0A8"/></w:r>'
    first = cell("A", '<w:vMerge w:val="restart"/>') + cell("B", '<w:gridSpan w:val="2"/>')
    second = cell("", "<w:vMerge/>") + cell("1") + cell("2")
    body = [
        paragraph(run("EUR ") + run("500", "<w:strike/>") + run("750", '<w:strike w:val="0"/>')),
        paragraph(
            run("10") + run("6", '<w:vertAlign w:val="superscript"/>') + run("x", '<w:rStyle w:val="N"/>')
        ),
        paragraph(tick + run(" yes ") + box + run(" no") + '<w:r><w:footnoteReference w:id="4"/></w:r>'),
        paragraph(f"<w:moveFrom>{run('5')}</w:moveFrom><w:del>{run('6')}</w:del><w:ins>{run('7')}</w:ins>"),
        f"<w:tbl><w:tr>{first}</w:tr><w:tr>{second}</w:tr></w:tbl>",
    ]
    styles = '<w:style w:styleId="N"><w:rPr><w:vanish/></w:rPr></w:style>'
    notes = f'<w:footnote w:id="4">{paragraph(run("Net."))}</w:footnote>'
    write_docx(tmp_path / "a.docx", "".join(body), styles=styles, footnotes=notes)
    expected = ["EUR ~~500~~ 750", "10^6", "☒ yes ☐ no[^1]", "7", "A | B | B\nA | 1 | 2", "[^1]: Net."]
    assert read(tmp_path / "a.docx").split("\n\n") == expected


def test_a_web_page_shows_the_same(tmp_path):
    (path := tmp_path / "a.html").write_text("""
        <style>.old { text-decoration: line-through } body div > .old + .note { display: none }</style>
        <div>EUR <span class="old">500</span>750<b class="note">draft</b><i hidden>draft</i></div>
        <p>10<sup>6</sup> of H<sub>2</sub>O on the 1<sup>st</sup>
        <p><input type="checkbox" checked>yes <input type="radio">no <input value="Ann">
        <select><option>Oslo<option selected>Rome</select>
        <ol start="3" type="a"><li><p>One</p><li value="9">Two</ol>
        <table><tr><td rowspan="2">A<td colspan="2">B<tr><td>1<td>2</table></html>End""")
    expected = ["EUR ~~500~~ 750", "10^6 of H₂O on the 1st", "☒ yes ☐ no Ann Rome", "c. One", "i. Two"]
    assert read(path).split("\n\n") == [*expected, "A | B | B\nA | 1 | 2", "End"]


def test_a_web_pages_styles_number_its_clauses_and_hide_its_preview(tmp_path):
    (path := tmp_path / "a.html").write_text("""
        <style>@media screen { ol { list-style: none } li::before { content: counters(item, ".") } }
        @media print { li { display: none } }</style>
        <div style="max-height: 0; overflow: hidden">Preview</div>
        <ol><li>A<li>B<ol><li><math><msup><mn>10</mn><mn>6</mn></msup></math></ol></ol>""")
    assert read(path).split() == ["1.", "A", "2.", "B", "2.1.", "10^(6)"]


def test_a_word_form_does_not_repeat_its_cells_and_a_pasted_scan_is_an_error(tmp_path):
    cells = [
        f'<w:tc><w:tcPr><w:gridSpan w:val="9"/></w:tcPr>{paragraph(run(text))}</w:tc>' for text in ("A", "B")
    ]
    write_docx(tmp_path / "a.docx", f"<w:tbl><w:tr>{''.join(cells)}</w:tr></w:tbl>")
    assert read(tmp_path / "a.docx") == "A | B"
    write_docx(tmp_path / "a.docx", paragraph("<w:r><w:pic/></w:r>"), header1=paragraph(run("ACME-0120")))
    with pytest.raises(ValueError, match="only pictures"):
        read(tmp_path / "a.docx")


@pytest.mark.parametrize("text", ["It costs 500 €.", "It costs £500.", "Mr Müller", "It is 20°C", "Acme™"])
def test_one_western_sign_is_not_taken_for_a_rare_encoding(tmp_path, text):
    (path := tmp_path / "a.txt").write_bytes(f"The total is in the letter. {text}".encode("cp1252"))
    assert read(path).endswith(text)


def test_each_mail_of_a_mailbox_is_decoded_as_mail_programs_do(tmp_path):
    bodies = {
        "iso-8859-1": ("500 €", "cp1252"),
        "gb2312": ("朱镕基", "gbk"),
        "us-ascii": ("Grüße aus Köln", "utf-8"),
        "unknown-8bit": ("Hello", "ascii"),
    }
    mails = [
        f"From a\nContent-Type: text/plain; charset={label}\n\n{text}\n\n".encode(encoding)
        for label, (text, encoding) in bodies.items()
    ]
    (path := tmp_path / "a.mbox").write_bytes(b"".join(mails))
    assert read(path).splitlines()[1::3] == [text for text, _ in bodies.values()]


def test_mail(tmp_path):
    mail = EmailMessage()
    mail["Subject"] = "Rechnung für März"
    mail.set_content("See the HTML.")
    mail.add_alternative("<p>Grüße! <s>5</s>7 €</p>", subtype="html", cte="base64")
    mail.add_attachment(b"%PDF", maintype="application", subtype="pdf", filename="bill.pdf")
    (path := tmp_path / "a.eml").write_bytes(bytes(mail).replace(b"base64", b"base64 "))
    assert read(path) == "Subject: Rechnung für März\n\nGrüße! ~~5~~ 7 €\n\n[Attachment, not shown: bill.pdf]"


def test_a_workbook_is_a_table_or_else_one_document(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Prices"], ["item", "rate", "fee", "day"], ["tea", 0.15, 1250.5, datetime.date(2025, 3, 1)]):
        sheet.append(row)
    sheet.append(["draft"])
    sheet.append(["jam", 7, "=B5*2"])
    sheet.append(["a_x000D_b", datetime.timedelta(hours=37.5)])
    sheet["B3"].number_format = "0%"
    sheet["C3"].number_format = "#,##0.00 [$€-407]"
    sheet["B5"].font = openpyxl.styles.Font(strike=True)
    sheet.row_dimensions[4].hidden = True
    book.save(path := tmp_path / "a.xlsx")
    assert read(path).splitlines()[2:] == [
        "item | rate | fee | day",
        "tea | 15% | 1250.50 € | 2025-03-01",
        "jam | ~~7~~ | [not computed: =B5*2] | ",
        "a b | 37:30:00 |  |",
    ]
    assert read(Files(path, text_column="item")).splitlines()[1::3][:2] == ["tea", "jam"]


def test_slides(tmp_path):
    deck = pytest.importorskip("pptx").Presentation()
    for title in ("Fees", "Draft"):
        slide = deck.slides.add_slide(deck.slide_layouts[5])
        slide.shapes.title.text = title
    slide.element.set("show", "0")
    table = deck.slides[0].shapes.add_table(2, 2, 0, 3_000_000, 900, 900).table
    table.cell(0, 0).merge(table.cell(1, 0))
    for place, text in {(0, 0): "A", (0, 1): "5", (1, 1): "7"}.items():
        table.cell(*place).text = text
    table.cell(0, 1).text_frame.paragraphs[0].runs[0].font._element.set("strike", "sngStrike")
    deck.save(path := tmp_path / "a.pptx")
    assert read(path) == "[Slide 1]\nFees\n\nA | ~~5~~\nA | 7"


@pytest.fixture
def pdf(tmp_path):
    pytest.importorskip("pypdfium2")

    def pdf(*pages, password=None):
        write_pdf(tmp_path / "a.pdf", pages, password)
        return read(tmp_path / "a.pdf")

    return pdf


def test_a_pdf_has_page_marks(pdf):
    assert pdf("One", "", "Three") == "[Page 1]\nOne\n\n[Page 2 has no text.]\n\n[Page 3]\nThree"
    assert pdf("One", password="") == "[Page 1]\nOne"
    with pytest.raises(ValueError, match="needs a password"):
        pdf("One", password="secret")


def test_a_pdf_keeps_rows_and_has_each_value_beside_its_label(pdf):
    def page(canvas):
        for x, column in ((72, ["Item", "tea"]), (200, ["Debit", ""]), (300, ["Credit", "5"])):
            for row, text in enumerate(column):
                canvas.drawString(x, 700 - 14 * row, text)
        canvas.drawString(72, 600, "Name: ____________")
        canvas.acroForm.textfield(name="f1", value="Ann", x=110, y=595, width=100, height=18)
        canvas.drawString(92, 570, "Agreed")
        canvas.acroForm.checkbox(name="f2", checked=True, x=72, y=568, size=12)

    _, header, row, _, name, _, tick = pdf(page).splitlines()
    assert (row.split(), row.index("5")) == (["tea", "5"], header.index("Credit"))
    assert (name, tick) == ("Name: Ann", "☒ Agreed")


def test_a_pdf_shows_strikes_and_powers_and_not_what_is_unseen(pdf):
    def page(canvas):
        canvas.drawString(72, 700, "500750")
        canvas.line(72, 704, 92, 704)
        canvas.drawString(72, 686, "10")
        canvas.line(72, 684, 92, 684)
        canvas.drawString(72, 672, "unpainted", mode=3)
        canvas.setFontSize(8)
        canvas.drawString(86, 691, "6", mode=0)
        canvas.setFillGray(1)
        canvas.drawString(72, 658, "white")

    assert pdf(page) == "[Page 1]\n~~500~~ 750\n10^6"


@pytest.mark.parametrize("amount", ["500", "800"])
def test_what_a_box_covers_is_not_read_and_what_is_drawn_twice_is_read_once(pdf, amount):
    def page(canvas):
        canvas.drawString(72, 700, "EUR 500")
        canvas.drawString(72, 686, "Paid by Ann Lee")
        canvas.rect(114, 682, 60, 14, stroke=0, fill=1)
        canvas.drawString(72, 672, "marked")
        canvas.drawString(72, 672, "mark")
        canvas.setFillGray(1)
        canvas.rect(70, 697, 90, 15, stroke=0, fill=1)
        canvas.setFillGray(0)
        canvas.drawString(72, 700, f"EUR {amount}")
        canvas.setFillAlpha(0.3)
        canvas.rect(70, 668, 90, 14, stroke=0, fill=1)

    assert pdf(page) == f"[Page 1]\nEUR {amount}\nPaid by\nmarked"


def test_japanese_in_a_font_that_is_not_embedded_is_read_tier_by_tier(pdf):
    from reportlab.pdfbase import cidfonts, pdfmetrics

    lines = ["この契約は三月から", "有効です", "料金は毎月", "五千円です"]

    def page(canvas):
        pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3", isVertical=True))
        canvas.setFont("HeiseiMin-W3", 12)
        for (x, y), line in zip([(500, 700), (484, 700), (500, 400), (484, 400)], lines, strict=True):
            canvas.drawString(x, y, line)

    assert pdf(page).split()[2:] == lines


def test_columns_of_prose_are_not_mixed(pdf):
    def page(canvas):
        for x, word in ((50, "left "), (320, "right ")):
            for row in range(6):
                canvas.drawString(x, 700 - 14 * row, word * 8)

    assert pdf(page).split()[2:] == ["left"] * 48 + ["right"] * 48


def test_a_scan_is_an_error_though_it_is_stamped(pdf):
    from PIL import Image
    from reportlab.lib.utils import ImageReader

    def scan(canvas):
        canvas.drawImage(ImageReader(Image.new("L", (8, 8))), 0, 0, 595, 842)
        canvas.drawString(20, 10, "ACME-000120")

    with pytest.raises(ValueError, match="2 of its 2 pages are scanned"):
        pdf(scan, scan)
    assert "[Page 2 is a picture" in pdf("One", scan, "Three")


def test_a_font_that_does_not_name_its_letters_is_an_error(pdf, tmp_path):
    (path := tmp_path / "b.pdf").write_bytes(b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>> endobj
4 0 obj <</Length 50>> stream
BT /F 12 Tf 20 200 Td <002b0048004f004f0052> Tj ET
endstream endobj
5 0 obj <</Type/Font/Subtype/Type0/BaseFont/X/Encoding/Identity-H/DescendantFonts[
<</Type/Font/Subtype/CIDFontType2/BaseFont/X>>]>> endobj
trailer <</Root 1 0 R>>""")
    with pytest.raises(ValueError, match="fonts on page 1"):
        read(path)


def test_the_command_shows_a_file_without_a_model(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_bytes("Größe".encode("cp850"))
    assert main(["batch", "--show", str(path), "--encoding", "cp850"]) == 0
    assert capsys.readouterr().out == "Größe\n"
