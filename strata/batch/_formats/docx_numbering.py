"""The numbers that Word puts before clauses and list items. A file holds only the rules for them."""

import re
from xml.etree.ElementTree import Element

from strata.batch._formats import markup
from strata.batch._formats.docx_styles import Styles, first, is_on, value

_LEVELS = 9
_CHINESE_FORMATS = (
    "chineseCounting",
    "chineseCountingThousand",
    "japaneseCounting",
    "taiwaneseCountingThousand",
)
_ALPHABETS = {
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЫЭЮЯ",
    "decimalEnclosedCircle": "①②③④⑤⑥⑦⑧⑨⑩⑪⑫⑬⑭⑮⑯⑰⑱⑲⑳",
    "ideographTraditional": "甲乙丙丁戊己庚辛壬癸",
}


def spell(number: int, kind: str) -> str:
    """A kind that is not known here, such as words, gives digits, which name the same clause."""
    if kind in ("lowerLetter", "upperLetter", "lowerRoman", "upperRoman"):
        text = markup.roman(number) if kind.endswith("Roman") else markup.repeated_letter(number)
        return text.upper() if kind.startswith("upper") else text
    if 0 < number <= len(_ALPHABETS.get(kind, "")):
        return _ALPHABETS[kind][number - 1]
    if kind in _CHINESE_FORMATS and 0 < number < 100:
        digits = ["", *"一二三四五六七八九"]
        tens, ones = divmod(number, 10)
        return (digits[tens] if tens > 1 else "") + ("十" if tens else "") + digits[ones]
    if kind == "ordinal":
        ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
        return f"{number}{ending}"
    return {"none": "", "decimalZero": f"{number:02}"}.get(kind, str(number))


class Numbering:
    """Lists that share an abstract definition share its counters, unless one overrides the start."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = {each.get("numId", ""): each for each in root.findall("num")}
        self._definitions = {each.get("abstractNumId", ""): each for each in root.findall("abstractNum")}
        self._counters: dict[Element, dict[int, int]] = {}
        self._begun: set[tuple[Element, int]] = set()

    def label(self, paragraph: Element) -> str:
        """Counts the paragraph, so call it once for each, in order."""
        styles = self._styles.of_paragraph(paragraph)
        holders = [paragraph, *styles]
        listing = self._lists.get(value(first(holders, "pPr/numPr/numId")))
        definition = self._definition(listing)
        if listing is None or definition is None:
            return ""
        depth = self._depth(paragraph, styles, definition)
        levels = [self._level(listing, definition, at) for at in range(_LEVELS)]
        counters = self._count(listing, definition, levels, depth)
        level = levels[depth]
        pattern = value(level, "lvlText")
        if value(level, "numFmt") == "bullet":
            font = level.find("rPr/rFonts")
            bullet = markup.in_font(pattern, "" if font is None else font.get("ascii", ""))
            return "  " * depth + (bullet if bullet in set("☐☑☒✓✗") else "-") + " "

        def number(found: re.Match[str]) -> str:
            at = int(found[1]) - 1
            kind = value(levels[at], ".//numFmt", "decimal")
            if is_on(level.find("isLgl")) and kind != "decimalZero":
                kind = "decimal"
            return spell(counters.get(at, _start(levels[at])), kind)

        label = re.sub(r"%([1-9])", number, pattern)
        return f"{label} " if label else ""

    def _definition(self, listing: Element | None) -> Element | None:
        definition = self._definitions.get(value(listing, "abstractNumId"))
        if link := value(definition, "numStyleLink"):
            linked = self._lists.get(value(first(self._styles.chain(link), "pPr/numPr/numId")))
            return self._definitions.get(value(linked, "abstractNumId"))
        return definition

    def _depth(self, paragraph: Element, styles: list[Element], definition: Element) -> int:
        depth = value(paragraph, "pPr/numPr/ilvl")
        by_style = {value(level, "pStyle"): level.get("ilvl", "") for level in definition.findall("lvl")}
        for style in styles:
            depth = depth or by_style.get(style.get("styleId", ""), "") or value(style, "pPr/numPr/ilvl")
        return min(max(int(depth or 0), 0), _LEVELS - 1)

    def _level(self, listing: Element, definition: Element, depth: int) -> Element:
        found = listing.findall(f"lvlOverride[@ilvl='{depth}']/lvl") or definition.findall(
            f"lvl[@ilvl='{depth}']"
        )
        return found[0] if found else Element("lvl")

    def _count(
        self, listing: Element, definition: Element, levels: list[Element], depth: int
    ) -> dict[int, int]:
        counters = self._counters.setdefault(definition, {})
        for at in range(depth + 1):
            restart = value(listing, f"lvlOverride[@ilvl='{at}']/startOverride")
            if restart and (listing, at) not in self._begun:
                counters[at] = int(restart)
            elif at not in counters:
                counters[at] = _start(levels[at])
            elif at == depth:
                counters[at] += 1
            self._begun.add((listing, at))
        for at in range(depth + 1, _LEVELS):
            if depth < int(value(levels[at], "lvlRestart", str(at))):
                counters.pop(at, None)
        return counters


def _start(level: Element) -> int:
    return int(value(level, "start", "0"))  # the standard's default, though Word always writes one
