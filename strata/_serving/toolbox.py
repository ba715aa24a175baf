"""A request's tools, of every kind, as the functions that a chat template knows."""

import json
import logging
from collections.abc import Iterable, KeysView
from typing import TYPE_CHECKING, NamedTuple

from strata import SchemaError, ToolCall
from strata._serving.errors import ApiError
from strata._serving.faults import INVALID_TOOL
from strata._serving.fields import Fields, Json
from strata._support.shutdown import delays_exit

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger("strata")

_INPUT = "input"
_TEXT_PARAMETERS = {
    "type": "object",
    "properties": {_INPUT: {"type": "string", "description": "The whole input of the tool, as plain text."}},
    "required": [_INPUT],
    "additionalProperties": False,
}


class Grammar(NamedTuple):
    syntax: str  # "lark" or "regex"
    source: str


class Toolbox:
    """A custom tool takes free text. The model sees it as a function of one string."""

    def __init__(self) -> None:
        self._definitions: dict[str, Json] = {}
        self.unstreamed: set[str] = set()  # the tools whose calls are sent only once they are whole
        self._custom: dict[str, LLMatcher | None] = {}

    @property
    def definitions(self) -> list[Json]:
        return list(self._definitions.values())

    @property
    def names(self) -> KeysView[str]:
        return self._definitions.keys()

    def add(self, definition: Json) -> None:
        name = definition["name"]
        given = {key: value for key, value in definition.items() if value is not None}
        if name == INVALID_TOOL:
            raise ApiError(f"no tool may be named {INVALID_TOOL}, which marks a faulty call", param="tools")
        if self._definitions.setdefault(name, given) != given:
            raise ApiError(f"two tools are named {name!r}", param="tools")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._definitions.pop(name, None)
            self._custom.pop(name, None)

    def add_custom(self, name: str, description: str | None, grammar: Grammar | None) -> None:
        if grammar:
            rule = f"The input must match this {grammar.syntax} grammar:\n{grammar.source}"
            description = f"{description}\n\n{rule}" if description else rule
        self.add({"name": name, "description": description, "parameters": _TEXT_PARAMETERS})
        self._custom[name] = _matcher(name, grammar) if grammar else None
        self.unstreamed.add(name)  # any part of a text is a text, so it could not be taken back

    def leave_out(self, tool: Fields, hosted: tuple[str, ...]) -> None:
        """For a type that strata has no definition of. `hosted` are the beginnings of a provider's own."""
        kind = tool.given.get("type")
        if not (isinstance(kind, str) and kind.startswith(hosted)):
            raise tool.wrong("type", f"is {kind!r}, which is not supported: describe the tool as a function")
        logger.warning("the tool %.80r is left out: only its provider's servers can run it", kind)

    def text_of(self, call: ToolCall) -> str | None:
        """The input of a sound call, if it is to a custom tool."""
        return call.arguments[_INPUT] if call.name in self._custom and not call.error else None

    def is_custom(self, name: str) -> bool:
        return name in self._custom

    def mismatch(self, call: ToolCall) -> str | None:
        """Why the input of a call that is otherwise sound breaks its tool's grammar, if it does."""
        matcher = self._custom.get(call.name)
        text = self.text_of(call)
        if matcher is None or text is None:
            return None
        matcher = matcher.deep_copy()
        data = text.encode(errors="replace")
        with delays_exit():
            taken = matcher.try_consume_tokens(list(data))
        if taken < len(data):
            rest = data[taken:].decode(errors="replace")
            return f"the input of {call.name} leaves its grammar at {rest!r:.60}"
        return None if matcher.is_accepting() else f"the input of {call.name} ends before its grammar does"


def text_as_arguments(text: str) -> str:
    """For a custom tool's call in a history."""
    return json.dumps({_INPUT: text})


@delays_exit()
def _matcher(name: str, grammar: Grammar) -> "LLMatcher":
    from llguidance import LLMatcher, LLTokenizer

    read = LLMatcher.grammar_from_lark if grammar.syntax == "lark" else LLMatcher.grammar_from_regex
    matcher = LLMatcher(LLTokenizer("byte"), read(grammar.source), log_level=0)
    if matcher.is_error():
        raise SchemaError(f"the grammar of the tool {name} cannot be read: {matcher.get_error()}")
    return matcher
