"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from strata._chat.enforceable import enforceable
from strata._chat.schema_tree import JsonSchema

ANYTHING = "/(?s:.*)/"


class Lark:
    """Collects rules. Each method returns an expression for use in further rules."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def marker(self, text: str) -> str:
        """The marker's own token if the vocabulary has one, or else its spelling."""
        return f"<[{self._markers[text]}]>" if text in self._markers else literal(text)

    def ended(self, text: str, marker: str) -> str:
        """Text and then a marker. A spelled one joins the terminal, or greedy text would swallow it."""
        if marker in self._markers:
            return f"({self.terminal(text)} {self.marker(marker)})"
        return self.terminal(f"{text} {literal(marker)}")

    def is_token(self, marker: str) -> bool:
        return marker in self._markers

    def shortest(self, expression: str) -> str:
        """A terminal that ends at its first match."""
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}[lazy]: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        return self._define(f"T{len(self._lines)}", expression)

    def rule(self, expression: str) -> str:
        return self._define(f"r{len(self._lines)}", expression)

    def reserve(self) -> str:
        """The name of a rule that may be used before `define` is called for it."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, expression: str) -> None:
        self._lines[int(name[1:])] = f"{name}: {expression}"

    def json(self, schema: JsonSchema, space: str = " ") -> str:
        """JSON on one line, with only `space` after a comma or colon, so no model can loop on whitespace."""
        layout = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
        return self.rule(f"%json {json.dumps(enforceable(schema) | {'x-guidance': layout})}")

    def _define(self, name: str, expression: str) -> str:
        self._lines.append(f"{name}: {expression}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex(pattern: str) -> str:
    """As in JSON Schema, `\\d` is an ASCII digit."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'd')}/"


def text_without(texts: Iterable[str], *, leading: bool = False) -> str:
    """A terminal's expression for text that holds none of `texts`, or with `leading` starts with none."""
    before = r"/\s*/" if leading else ANYTHING
    return f"({ANYTHING} & ~({before} {either(map(literal, texts))} {ANYTHING}))"


def search_pattern(pattern: str) -> str:
    """An expression for text in which JSON Schema's `pattern` is found."""
    start = "" if pattern.startswith("^") else ANYTHING
    inside, anchored = re.subn(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
    return f"({start} {regex(inside)} {'' if anchored else ANYTHING})"
