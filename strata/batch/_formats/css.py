"""The few CSS properties that change what a page says."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import cssselect
import tinycss2
from lxml.etree import XPathError

_PROPERTIES = (
    "display",
    "visibility",
    "opacity",
    "font-size",
    "text-decoration",
    "vertical-align",
    "list-style",
    "content",
    "overflow",
    "max-height",
)
_SHORTHANDS = {"text-decoration-line": "text-decoration", "list-style-type": "list-style"}
_EVERY_SCREEN = ("screen", "only screen", "all")
_LABELS = ("before", "marker")  # what these pseudo-elements hold is put down as the element's `content`
_INLINE = (1 << 30, 0, 0)  # a `style` attribute outranks any selector


class _Translator(cssselect.HTMLTranslator):
    """Looks back from each element. Paths that lead forwards take libxml2 quadratic time to merge."""

    def xpath_descendant_combinator(self, left: Any, right: Any) -> Any:
        return right.add_condition(f"ancestor::{left}")

    def xpath_child_combinator(self, left: Any, right: Any) -> Any:
        return right.add_condition(f"parent::{left}")

    def xpath_direct_adjacent_combinator(self, left: Any, right: Any) -> Any:
        return right.add_condition(f"preceding-sibling::*[1]/self::{left}")

    def xpath_indirect_adjacent_combinator(self, left: Any, right: Any) -> Any:
        return right.add_condition(f"preceding-sibling::{left}[1]")


def styles(root: Any) -> dict[Any, dict[str, str]]:
    """What the page's own style sheets and attributes set on each element. Linked sheets are not fetched."""
    found: list[tuple[tuple[bool, tuple[int, int, int]], Any, str, str]] = []
    for sheet in root.iter("style"):
        if sheet.get("media") == "print":
            continue
        for rule in _rules(sheet.text or ""):
            if not (declared := list(_declarations(rule.content))):
                continue
            for rank, element, is_label in _matches(root, tinycss2.serialize(rule.prelude)):
                found += [
                    ((important, rank), element, name, value)
                    for name, value, important in declared
                    if is_label == (name == "content")
                ]
    for element in root.iterfind(".//*[@style]"):
        declared = list(_declarations(element.get("style")))
        found += [((important, _INLINE), element, name, value) for name, value, important in declared]
    computed: dict[Any, dict[str, str]] = defaultdict(dict)
    for _, element, name, value in sorted(found, key=lambda each: each[0]):
        computed[element][name] = value
    return computed


def _rules(sheet: Any) -> Iterator[Any]:
    for rule in tinycss2.parse_stylesheet(sheet, skip_comments=True, skip_whitespace=True):
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and tinycss2.serialize(rule.prelude).strip().lower() in _EVERY_SCREEN:
            yield from _rules(rule.content or [])


def _declarations(block: Any) -> Iterator[tuple[str, str, bool]]:
    for each in tinycss2.parse_blocks_contents(block):
        if each.type == "declaration":
            name = _SHORTHANDS.get(each.lower_name, each.lower_name)
            if name in _PROPERTIES:
                yield name, tinycss2.serialize(each.value).strip().lower(), each.important


def _matches(root: Any, selectors: str) -> Iterator[tuple[tuple[int, int, int], Any, bool]]:
    """Each element with the selector's rank, and whether the rule is for its label."""
    try:
        for selector in cssselect.parse(selectors):
            if selector.pseudo_element in (None, *_LABELS):
                for element in root.xpath(_Translator().selector_to_xpath(selector)):
                    yield selector.specificity(), element, selector.pseudo_element is not None
    except (cssselect.SelectorError, XPathError):
        return  # a browser, too, skips a rule that it cannot parse
