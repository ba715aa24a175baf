"""The text of a PowerPoint file, slide by slide."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pptx
from lxml import etree

from strata.batch._formats import markup
from strata.batch._formats.markup import PLAIN, Look, Run
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_DATA_LINK = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}dm"


def read_slides(file: BinaryIO) -> Record:
    record = Record()
    slides = []
    has_text = False
    for number, slide in enumerate(pptx.Presentation(file).slides, 1):
        if slide.element.get("show") in ("0", "false"):
            record.left_out["hidden slides"] += 1
            continue
        texts = [text for text in _shapes(slide.shapes, record) if text.strip()]
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            texts.append(f"Speaker's notes: {_frame(notes)}")
        has_text |= bool(texts)
        slides.append(f"[Slide {number}]\n" + "\n\n".join(texts))
    if slides and not has_text:
        raise FormatError("its slides have no text: if they are pictures, run OCR first")
    record.text = markup.tidy("\n\n".join(slides))
    return record


def _shapes(shapes: Any, record: Record) -> Iterator[str]:
    """From top to bottom, since the file has them in the order in which they were drawn."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if shape.element.xpath("./*/p:cNvPr[@hidden='1']"):
            record.left_out["hidden shapes"] += 1
        elif hasattr(shape, "shapes"):
            yield from _shapes(shape.shapes, record)
        elif shape.has_text_frame:
            yield _frame(shape.text_frame)
        elif getattr(shape, "has_table", False):
            yield _table(shape.table)
        elif getattr(shape, "has_chart", False):
            yield _chart(shape.chart)
        elif (diagram := shape.element.find(".//{*}relIds")) is not None:
            data = shape.part.related_part(diagram.get(_DATA_LINK)).blob
            root = etree.fromstring(data, etree.XMLParser(resolve_entities=False))
            yield "\n".join(markup.joined(_runs(paragraph)) for paragraph in root.iter("{*}p"))
        elif shape.element.find(".//{*}blip") is not None:
            record.left_out["pictures"] += 1


def _frame(frame: Any) -> str:
    lines = []
    counters: dict[
        int, tuple[tuple[str, int], int]
    ] = {}  # by level: the list's scheme and start, and its count
    for paragraph in frame.paragraphs:
        text = markup.joined(_runs(paragraph._p))
        if not text.strip():
            continue
        level = paragraph.level
        scheme, count = counters.get(level, (None, 0))
        counters = {outer: each for outer, each in counters.items() if outer < level}
        if (numbered := paragraph._p.find("{*}pPr/{*}buAutoNum")) is not None:
            own = numbered.get("type", ""), int(numbered.get("startAt", 1))
            count = count + 1 if own == scheme else own[1]
            counters[level] = own, count
            text = f"{_label(count, own[0])} {text}"
        lines.append("  " * level + text)
    return "\n".join(lines)


def _label(number: int, scheme: str) -> str:
    label = str(number)
    if scheme.startswith(("alpha", "roman")):
        label = markup.roman(number) if scheme.startswith("roman") else markup.repeated_letter(number)
    label = label.upper() if "Uc" in scheme else label
    if scheme.endswith("ParenBoth"):
        return f"({label})"
    return f"{label})" if scheme.endswith("ParenR") else f"{label}."


def _runs(paragraph: Any) -> Iterator[Run]:
    for child in paragraph:
        if child.tag.endswith("}br"):
            yield "\n", PLAIN
        elif text := child.findtext("{*}t"):
            properties = child.find("{*}rPr")
            attributes = {} if properties is None else properties.attrib
            rise = float(attributes.get("baseline", "0").rstrip("%"))
            font = child.find("{*}rPr/{*}latin")
            text = markup.in_font(text, "" if font is None else font.get("typeface", ""))
            yield text, Look(attributes.get("strike", "noStrike") != "noStrike", rise > 0, rise < 0)


def _table(table: Any) -> str:
    rows = [[_frame(cell.text_frame) for cell in row.cells] for row in table.rows]
    for top, row in enumerate(table.rows):
        for left, cell in enumerate(row.cells):
            if cell.is_merge_origin:
                for texts in rows[top : top + cell.span_height]:
                    texts[left : left + cell.span_width] = [rows[top][left]] * cell.span_width
    return markup.table(rows)


def _chart(chart: Any) -> str:
    rows = [["Chart: " + (_frame(chart.chart_title.text_frame) if chart.has_title else "")]]
    for plot in chart.plots:
        rows.append(["", *map(str, plot.categories)])
        for series in plot.series:
            rows.append([series.name, *("" if each is None else f"{each:.15g}" for each in series.values)])
    return markup.table(rows)
