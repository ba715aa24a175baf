"""The syntaxes in which a call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.base import (
    PROSE,
    Block,
    Call,
    Source,
    Syntax,
    malformed,
    name_in,
    tagged_grammar,
    write_tagged,
)
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker
from strata._text.messages import plain

_SHAPE = 'it should be an object with a "name" and "arguments"'
_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = {"name", "id", "type", *_ARGUMENT_KEYS}
_FIRST_OBJECT = re.compile(r"\[?\s*(?=\{)")
_NEXT_OBJECT = re.compile(r"[\s,;]*(?=\{)")
_BRACKETS = re.compile(r"(?:\s*[,;\]}])*")  # the end of a list, and any that the model wrote too many


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if value.setdefault(key, item) != item:
            raise ValueError(f"the key {key!r} has two values")
    return value


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)  # models leave line breaks in strings


class JsonSyntax(Syntax):
    """Objects in a row or in a list. They are read one by one, so a broken one spares those before it."""

    @property
    def plain_head(self) -> str:
        tags = "|".join(re.escape(opener) for opener in self.openers if not opener.startswith("{"))
        opener = f"(?:{tags})?" if self.leading else f"(?:{tags})"
        return opener + r'\s*\[?\s*\{\s*"name":\s*"(?P<name>[^"]*)",\s*"(?:arguments|parameters)":\s*\{'

    def read(self, source: Source) -> Block | None:
        text = source.text
        start = self.after_openers(text)
        gap = _FIRST_OBJECT.match(text, start)
        if gap is None:
            return self.read_unshaped(source, start, _SHAPE)
        calls: list[Call] = []
        end = start
        while gap:
            try:
                value, end = DECODER.raw_decode(text, gap.end())
            except (ValueError, RecursionError) as error:
                broken = self.read_broken(source, gap.end(), reason_of(error))
                return broken and Block(calls + broken.calls, broken.end)
            calls.append(_call(value, text[gap.end() : end]))
            gap = _NEXT_OBJECT.match(text, end)
        return self.end_block(source, calls, end)

    def end_block(self, source: Source, calls: list[Call], position: int) -> Block | None:
        """The last call ends at `position`, unless a bracket closed it early and more arguments follow."""
        text = source.text
        brackets = _BRACKETS.match(text, position)
        assert brackets
        rest = text[brackets.end() :].lstrip()
        if rest.startswith(self.closer):
            return Block(calls, len(text) - len(rest) + len(self.closer))
        if rest.startswith(self.openers):
            return Block(calls, brackets.end())
        if not source.ended:
            return None
        if self.closer.startswith(rest):
            return Block(calls, len(text))
        goes_on = "," in brackets[0] or re.match(r""":|["'][^"'\n]*["']\s*:""", rest)
        if not goes_on and self.closer not in rest[: self.next_opener(rest, 0)]:
            return Block(calls, brackets.end())
        last = calls[-1]
        broken = self.read_broken(source, position - len(last.raw), "text follows its JSON", last.name)
        return broken and Block(calls[:-1] + broken.calls, broken.end)


class Hermes(JsonSyntax):
    """`{"name": ..., "arguments": ...}` between tags."""

    def is_used_by(self, template: str) -> bool:
        return "<tool_call>" in template and bool(re.search(r"""["']arguments\\?["']:""", template))

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return object_starts("", names)

    def read(self, source: Source) -> Block | None:
        block = super().read(source)
        if block and source.text.startswith("{") and not source.text.endswith(self.closer, 0, block.end):
            return PROSE  # with neither tag it is only JSON
        return block

    def write(self, calls: Sequence[Call]) -> list[str]:
        return write_tagged(self, (write_json(call, "arguments") for call in calls))

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        body = either(json_grammar(lark, tool, "arguments") for tool in tools)
        return tagged_grammar(self, lark, body, several)


class JsonList(JsonSyntax):
    """An opener, and one JSON list of calls."""

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return object_starts("[", names)

    def read(self, source: Source) -> Block | None:
        block = super().read(source)
        if block is None or not source.text.startswith("[{"):
            return block
        # With no opener it is only JSON, unless it has all of a call's form and ends the reply.
        has_form = all(not call.error and '"arguments"' in call.raw for call in block.calls)
        return block if has_form and not source.text[block.end :].strip() else PROSE

    def write(self, calls: Sequence[Call]) -> list[str]:
        return [Marker(self.openers[0]), f"[{', '.join(write_json(call, 'arguments') for call in calls)}]"]

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        call = lark.rule(either(json_grammar(lark, tool, "arguments") for tool in tools))
        more = f'(", " {call})*' if several else ""
        return f'{either(map(lark.marker, self.openers))} "[" {call} {more} "]"'


class Granite(JsonList):
    """The small models spell the marker without its bars."""

    openers = ("<|tool_call|>", "<tool_call>")

    def is_used_by(self, template: str) -> bool:
        return "<|tool_call|>" in template and "<|start_of_role|>" in template


class Llama3(JsonSyntax):
    """The whole answer is `{"name": ..., "parameters": ...}`. Its templates take one call a turn."""

    openers = ("<|python_tag|>", '{"name"', '{"type": "function"')
    leading = True

    _OTHER_JSON = re.compile(r'\{"name":\s*(?:[^"\s]|"[^"]*"\s*(?:\}|,\s*"(?!parameters"|arguments")[^"]*"))')

    def is_used_by(self, template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def read(self, source: Source) -> Block | None:
        return PROSE if self._OTHER_JSON.match(source.text) else super().read(source)

    def write(self, calls: Sequence[Call]) -> list[str]:
        return ["; ".join(write_json(call, "parameters") for call in calls)]

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        return either(json_grammar(lark, tool, "parameters") for tool in tools)


def _call(value: dict[str, Any], raw: str) -> Call:
    given = [key for key in _ARGUMENT_KEYS if key in value]
    # Under any other key there may be arguments, and the tool would run without them.
    if not isinstance(value.get("name"), str) or value.keys() - _KEYS or len(given) > 1:
        return Call(name_in(raw), {}, raw, malformed(_SHAPE))
    return call_with(value["name"], value[given[0]] if given else None, raw)


def call_with(name: str, arguments: Any, raw: str) -> Call:
    """`arguments` is decoded JSON: an object, an object's text as OpenAI has it, or nothing."""
    try:
        name = plain(name, "the name")
        if arguments in (None, "", []):
            arguments = {}
        arguments = plain(DECODER.decode(arguments) if isinstance(arguments, str) else arguments, "arguments")
    except (ValueError, RecursionError) as error:
        return Call(name_in(raw) or plain(name, "the name", mend=True), {}, raw, malformed(reason_of(error)))
    if not isinstance(arguments, dict):
        return Call(name, {}, raw, malformed("its arguments should be an object"))
    return Call(name, arguments, raw)


def reason_of(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg}: {error.doc[error.pos :][:20]!r}"
    return "it is nested too deep" if isinstance(error, RecursionError) else str(error)


def object_starts(before: str, names: Iterable[str]) -> list[str]:
    return [f'{before}{{"name":{space}"{name}"' for name in names for space in ("", " ")]


def write_json(call: Call, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


def arguments_grammar(lark: Lark, tool: CheckedTool) -> str:
    schema = tool.schema
    if schema.get("properties") == {}:
        schema = {"additionalProperties": False} | schema
    return lark.json(schema)


def json_grammar(lark: Lark, tool: CheckedTool, key: str) -> str:
    # Cut where JSON's own tokens end: the lexer is greedy, and a JSON answer may start the same way.
    head = ("{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": ")
    return f'{" ".join(map(literal, head))} {arguments_grammar(lark, tool)} "}}"'
