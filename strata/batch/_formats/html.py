"""The text that a browser would show."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import lxml.html

from strata.batch._formats import css, markup
from strata.batch._formats.markup import PLAIN, Look, Run
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_UNSEEN = ("script", "style", "template", "datalist", "rt", "rp", "annotation")
_BLOCK = re.compile(
    "p|h[1-6]|title|div|section|article|main|header|footer|nav|aside|blockquote|pre|[uod]l|table|hr"
    "|figure|address|form|details|fieldset|center"
)
_LINE = re.compile("li|tr|t[dh]|d[td]|caption|figcaption|summary|legend")
_LEFT_OUT = {"img": "pictures", "iframe": "frames", "frame": "frames", "object": "embedded files"}
_LIST_TYPES = {"a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}
_FORMULAS = {"mfrac": "({})/({})", "msup": "{}^({})", "msub": "{}_({})", "msubsup": "{}_({})^({})"}
_MOST_SPAN = 1000  # columns, as in browsers
# Terms and conditions get numbers such as 4.2 from `counters(item, ".")`.
_COUNTER = re.compile(r"counter(?P<nested>s?)\([^,)]*(?P<options>[^)]*)\)")
_ZERO = re.compile(r"0*\.?0+[a-z%]*")

# Until the end, these stand for a gap that merges with its neighbours. The parser lets no page hold them.
_SPACE = "\x1c"
_NEW_LINE = "\x1d"
_NEW_BLOCK = "\x1e"
_AFTER_LABEL = "\x1f"  # a space that keeps an item on the line of its number
_GAPS = re.compile(f"[{_SPACE}{_NEW_LINE}{_NEW_BLOCK}{_AFTER_LABEL}]+")


class _Inherited(NamedTuple):
    look: Look = PLAIN
    verbatim: bool = False
    invisible: bool = False
    sizeless: bool = False


def read_html(page: str) -> Record:
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    # The parser drops what follows these tags, and a browser does not.
    page = re.sub(r"(?i)</(?:body|html)\s*>", "", _GAPS.sub(" ", page))
    root = lxml.etree.fromstring(page.encode(), parser) if page.strip() else None
    if fatal := parser.error_log.filter_from_fatals():
        raise FormatError(f"its HTML cannot be read to the end: {fatal[0].message}")
    if root is None:
        return Record()
    reader = _Reader(root)
    reader.record.text = markup.tidy(reader.text(root, _Inherited()))
    return reader.record


def _gap(found: re.Match[str]) -> str:
    if _AFTER_LABEL in found[0]:
        return " "
    if _NEW_BLOCK in found[0]:
        return "\n\n"
    return "\n" if _NEW_LINE in found[0] else " "


def _integer(element: Any, name: str, default: int) -> int:
    found = re.match(r"\s*(-?\d{1,9})", element.get(name, ""))
    return int(found[1]) if found else default


class _Reader:
    def __init__(self, root: Any) -> None:
        self.record = Record()
        self._styles = css.styles(root)
        self._labels: dict[Any, str] = {}

    def text(self, element: Any, inherited: _Inherited) -> str:
        text = _GAPS.sub(_gap, markup.joined(self._runs(element, inherited)))
        return re.sub(r" ?\0 ?", "\n", text).strip()

    def _is_hidden(self, element: Any) -> bool:
        style = self._styles.get(element, {})
        closed = element.tag == "dialog" and element.get("open") is None
        display = style.get("display", "none" if closed or element.get("hidden") is not None else "")
        vanishing = ("opacity", "max-height") if style.get("overflow") == "hidden" else ("opacity",)
        return display == "none" or any(_ZERO.fullmatch(style.get(name, "")) for name in vanishing)

    def _inherit(self, element: Any, outer: _Inherited) -> _Inherited:
        style = self._styles.get(element, {})
        tag = element.tag
        line = style.get("text-decoration", "line-through" if tag in ("s", "strike", "del") else "")
        height = style.get("vertical-align", {"sup": "super", "sub": "sub"}.get(tag))
        look = Look(
            outer.look.struck or "line-through" in line,
            outer.look.raised or height == "super",
            outer.look.lowered or height == "sub",
        )
        invisible = (
            style["visibility"] in ("hidden", "collapse") if "visibility" in style else outer.invisible
        )
        sizeless = bool(_ZERO.fullmatch(style["font-size"])) if "font-size" in style else outer.sizeless
        return _Inherited(look, outer.verbatim or tag in ("pre", "textarea"), invisible, sizeless)

    def _runs(self, element: Any, outer: _Inherited) -> Iterator[Run]:
        tag = element.tag
        if not isinstance(tag, str) or tag in _UNSEEN:
            return
        if self._is_hidden(element):
            self.record.left_out["pieces of hidden text"] += bool(element.text_content().strip())
            return
        inherited = self._inherit(element, outer)
        display = self._styles.get(element, {}).get("display", "")
        gap = _NEW_BLOCK if _BLOCK.fullmatch(tag) else ""
        if _LINE.fullmatch(tag) or (not gap and display in ("block", "flex", "grid")):
            gap = _NEW_LINE
        if tag in ("ol", "ul"):
            self._number(element)
        label = self._labels.get(element)
        yield gap + (f"{label}.{_AFTER_LABEL}" if label else ""), PLAIN
        if tag in _LEFT_OUT:
            self.record.left_out[_LEFT_OUT[tag]] += 1
        if tag == "br":
            yield "\0", PLAIN
        elif tag in ("input", "select", "img"):
            yield from self._words(_shown_by(element), inherited)
        elif len(element) == _FORMULAS.get(tag, "").count("{}") > 0:
            yield _FORMULAS[tag].format(*(self.text(child, inherited) for child in element)), PLAIN
        elif tag == "table" and _is_grid(element):
            yield self._table(element, inherited), PLAIN
        else:
            yield from self._words(element.text, inherited)
            for child in element:
                yield from self._runs(child, inherited)
                yield from self._words(child.tail, inherited)
        yield gap, PLAIN

    def _words(self, text: str | None, inherited: _Inherited) -> Iterator[Run]:
        if not text:
            return
        if inherited.invisible or inherited.sizeless:
            self.record.left_out["pieces of hidden text"] += bool(text.strip())
        else:
            yield text if inherited.verbatim else re.sub(r"\s+", _SPACE, text), inherited.look

    def _number(self, listing: Any) -> None:
        items = [item for item in listing.findall("li") if not self._is_hidden(item)]
        step = 1 if listing.get("reversed") is None else -1
        number = _integer(listing, "start", 1 if step > 0 else len(items))
        usual = _LIST_TYPES.get(listing.get("type"), "decimal" if listing.tag == "ol" else "none")
        kind = self._styles.get(listing, {}).get("list-style", usual)
        outer = self._labels.get(next(listing.iterancestors("li"), None))
        for item in items:
            number = _integer(item, "value", number)
            style = self._styles.get(item, {})
            if counter := _COUNTER.search(style.get("content", "")):
                label = _list_label(number, counter["options"])
                self._labels[item] = f"{outer}.{label}" if outer and counter["nested"] else label
            else:
                self._labels[item] = _list_label(number, style.get("list-style", kind))
            number += step

    def _table(self, table: Any, inherited: _Inherited) -> str:
        rows = [[self.text(caption, inherited)] for caption in table.findall("caption")]
        hanging: dict[int, tuple[str, int]] = {}  # by column: a cell of an earlier row, and its last row
        for number, row in enumerate(table.xpath("./tr | ./*/tr")):
            if self._is_hidden(row) or self._is_hidden(row.getparent()):
                self.record.left_out["pieces of hidden text"] += 1
                continue
            hanging = {column: each for column, each in hanging.items() if each[1] >= number}
            cells = {column: text for column, (text, _) in hanging.items()}
            own = [cell for cell in row.xpath("./td | ./th") if not self._is_hidden(cell)]
            column = 0
            for cell in own:
                text = self.text(cell, self._inherit(row, inherited))
                span = 1 if len(own) == 1 else min(max(_integer(cell, "colspan", 1), 1), _MOST_SPAN)
                for _ in range(span):
                    while column in cells:
                        column += 1
                    cells[column] = text
                    hanging[column] = text, number + _integer(cell, "rowspan", 1) - 1
            rows.append([cells.get(at, "") for at in range(max(cells, default=-1) + 1)])
        return markup.table(rows)


def _is_grid(table: Any) -> bool:
    """Not a table that only lays out a page, or a faulty one with text outside its cells."""
    if table.find(".//table") is not None:
        return False
    cells = table.xpath("./caption | ./tr/td | ./tr/th | ./*/tr/td | ./*/tr/th")
    in_cells = "".join(cell.text_content() for cell in cells)
    return len("".join(in_cells.split())) == len("".join(table.text_content().split()))


def _list_label(number: int, kind: str) -> str:
    if "roman" in kind:
        label = markup.roman(number)
    elif "alpha" in kind or "latin" in kind:
        label = "" if number > 0 else str(number)
        while number > 0:
            number, place = divmod(number - 1, 26)
            label = chr(ord("a") + place) + label
    else:
        label = "" if re.search("none|disc|circle|square", kind) else str(number)
    return label.upper() if "upper" in kind else label


def _shown_by(control: Any) -> str:
    kind = control.get("type", "").lower()
    if control.tag == "img":
        return f" {control.get('alt')} " if control.get("alt") else ""
    if control.tag == "select":
        options = control.findall(".//option")
        chosen = [option for option in options if option.get("selected") is not None]
        shown = chosen or (options[:1] if control.get("multiple") is None else [])
        return f" {', '.join(option.text_content() for option in shown)} "
    if kind in ("checkbox", "radio"):
        return f" {markup.UNTICKED if control.get('checked') is None else markup.TICKED} "
    return "" if kind in ("hidden", "password") else f" {control.get('value', '')} "
