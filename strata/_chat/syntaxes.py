"""The ways in which models write tool calls. A new one is a class here and an entry in `SYNTAXES`."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from strata._chat.lark import Lark, either, literal, regex, search_pattern, text_without
from strata._chat.tools import Tool
from strata._chat.validation import JsonSchema, branches
from strata._text.guard import Marker
from strata._text.messages import plain


class Call(NamedTuple):
    """A call as it is written, not yet compared with any tool."""

    name: str
    arguments: dict[str, Any]
    raw: str = ""
    error: str | None = None


class Syntax(ABC):
    """A block of calls starts with one of `openers` and runs to `closer`, or else to the reply's end."""

    openers: tuple[str, ...] = ("<tool_call>",)
    closer = "</tool_call>"
    inner_tags: tuple[str, ...] = ()  # markers that are part of a block
    needs_closer = False  # whether a call may look whole while more arguments are to come
    leading = False  # whether an opener counts only at the start of the answer
    quotes_strings = True  # if not, every value is read as text, and only a schema can tell its type

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.openers, *self.inner_tags, self.closer)

    @abstractmethod
    def is_used_by(self, template: str) -> bool: ...

    def ends_at_closer(self, body: str) -> bool:
        """Whether a closer after `body` ends the block. It may be part of a value, or mean nothing here."""
        return False

    @abstractmethod
    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        """The calls of a block and the text after them. Only what is no block at all has no calls."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> list[str]:
        """The parts of a `MarkedText`."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        """An expression for one call to any of `tools`, or with `several` for one or more."""


class _Tagged(Syntax):
    """Each call has its own pair of tags."""

    @abstractmethod
    def _body(self, call: Call) -> str: ...

    @abstractmethod
    def _body_grammar(self, lark: Lark, tool: Tool) -> str: ...

    def write(self, calls: Sequence[Call]) -> list[str]:
        opener, closer = Marker(self.openers[0]), Marker(self.closer)
        return [part for call in calls for part in ("\n", opener, f"\n{self._body(call)}\n", closer)][1:]

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        body = either(self._body_grammar(lark, tool) for tool in tools)
        call = lark.rule(rf'{lark.marker(self.openers[0])} "\n" {body} "\n" {lark.marker(self.closer)}')
        return rf'{call} ("\n" {call})*' if several else call


class QwenXml(_Tagged):
    """`<function=NAME>`, then `<parameter=KEY>` and a value for each argument. Strings are not quoted."""

    quotes_strings = False

    _FUNCTION = re.compile(r"\s*<function=([^<>\n]*)>")
    _PARAMETER = re.compile(
        r"\s*<parameter=([^<>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))", re.DOTALL
    )
    _END = re.compile(r"\s*</function>")
    _VALUE_END = "\n</parameter>"

    def is_used_by(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def ends_at_closer(self, body: str) -> bool:
        return body.rstrip().endswith("</function>") or body.rfind("<parameter=") <= body.rfind(
            "</parameter>"
        )

    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        calls: list[Call] = []
        start = 0
        while function := self._FUNCTION.match(body, start):
            arguments, position = {}, function.end()
            while parameter := self._PARAMETER.match(body, position):
                arguments[parameter[1].strip()], position = parameter[2], parameter.end()
            if not (end := self._END.match(body, position)):
                error = "the call is malformed: </parameter> or </function> is missing"
                return [*calls, Call(function[1].strip(), arguments, body[start:].strip(), error)], ""
            calls.append(Call(function[1].strip(), arguments, body[start : end.end()].strip()))
            start = end.end()
        if not calls:
            return [
                Call("", {}, body.strip(), "the call is malformed: it should start with <function=NAME>")
            ], ""
        return calls, body[start:]

    def _body(self, call: Call) -> str:
        lines = [
            f"<parameter={key}>\n{_bare(value)}{self._VALUE_END}" for key, value in call.arguments.items()
        ]
        return "\n".join([f"<function={call.name}>", *lines, "</function>"])

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = _bare_arguments(
            lark, tool, lambda key: literal(f"\n<parameter={key}>\n"), self._VALUE_END, self.closer
        )
        return rf'{literal(f"<function={tool.name}>")} {arguments} "\n</function>"'


class Glm(Syntax):
    """The name, then `<arg_key>` and `<arg_value>` for each argument. Strings are not quoted."""

    quotes_strings = False
    needs_closer = True
    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    _NAME = re.compile(r"\s*([^<>\s]*)\s*")
    _ARGUMENT = re.compile(
        r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL
    )

    def __init__(self, gap: str) -> None:
        """`gap` stands between the parts of a call: a line break up to GLM-4.6, and nothing since."""
        self._gap = gap

    def is_used_by(self, template: str) -> bool:
        return "<tool_call>" in template and f"</arg_key>{self._gap}<arg_value>" in template.replace(
            "\\n", "\n"
        )

    def ends_at_closer(self, body: str) -> bool:
        return body.rfind("<arg_value>") <= body.rfind("</arg_value>")

    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        name = self._NAME.match(body)
        assert name
        arguments, position = {}, name.end()
        while argument := self._ARGUMENT.match(body, position):
            arguments[argument[1].strip()], position = argument[2], argument.end()
        error = None
        if not name[1] or position < len(body):
            error = (
                "the call is malformed: it should be a name, then <arg_key> and <arg_value> for each argument"
            )
        return [Call(name[1], arguments, body.strip(), error)], ""

    def write(self, calls: Sequence[Call]) -> list[str]:
        gap, tags, parts = self._gap, [Marker(tag) for tag in self.inner_tags], []
        for call in calls:
            parts += [gap, Marker(self.openers[0]), call.name, gap]
            for key, value in call.arguments.items():
                parts += [tags[0], key, tags[1], gap, tags[2], _bare(value), tags[3], gap]
            parts.append(Marker(self.closer))
        return parts[1:]

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        gap, tags = literal(self._gap), [lark.marker(tag) for tag in self.inner_tags]

        def head(key: str) -> str:
            return f"{gap} {tags[0]} {literal(key)} {tags[1]} {gap} {tags[2]}"

        body = either(
            f"{literal(tool.name)} {_bare_arguments(lark, tool, head, self.inner_tags[3], self.closer)}"
            for tool in tools
        )
        call = lark.rule(f"{lark.marker(self.openers[0])} {body} {gap} {lark.marker(self.closer)}")
        return f"{call} ({gap} {call})*" if several else call


class Hermes(_Tagged):
    """`{"name": ..., "arguments": ...}` between tags."""

    _CLOSED_STRINGS = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+')

    def is_used_by(self, template: str) -> bool:
        return "<tool_call>" in template and bool(re.search(r"""["']arguments\\?["']:""", template))

    def ends_at_closer(self, body: str) -> bool:
        # A JSON string stays on its line, so a quote that was never closed spoils only its own call.
        return bool(self._CLOSED_STRINGS.fullmatch(body, body.rfind("\n") + 1))

    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        return _read_json(body)

    def _body(self, call: Call) -> str:
        return _write_json(call, "arguments")

    def _body_grammar(self, lark: Lark, tool: Tool) -> str:
        return _json_grammar(lark, tool, "arguments")


class Granite(Syntax):
    """One JSON list of calls. The small models spell the marker without its bars."""

    openers = ("<|tool_call|>", "<tool_call>")

    def is_used_by(self, template: str) -> bool:
        return "<|tool_call|>" in template and "<|start_of_role|>" in template

    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        return _read_json(body)

    def write(self, calls: Sequence[Call]) -> list[str]:
        return [Marker(self.openers[0]), f"[{', '.join(_write_json(call, 'arguments') for call in calls)}]"]

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        call = lark.rule(either(_json_grammar(lark, tool, "arguments") for tool in tools))
        more = f'(", " {call})*' if several else ""
        return f'{either(map(lark.marker, self.openers))} "[" {call} {more} "]"'


class Llama3(Syntax):
    """The whole answer is `{"name": ..., "parameters": ...}`. Its templates take one call a turn."""

    openers = ("<|python_tag|>", '{"name"', '{"type": "function"')
    leading = True

    _OTHER_JSON = re.compile(r'\{"name":\s*(?:[^"\s]|"[^"]*"\s*(?:\}|,\s*"(?!parameters"|arguments")[^"]*"))')

    def is_used_by(self, template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def read(self, opener: str, body: str) -> tuple[list[Call], str]:
        text = opener + body if opener.startswith("{") else body
        return ([], text) if self._OTHER_JSON.match(opener + body) else _read_json(text)

    def write(self, calls: Sequence[Call]) -> list[str]:
        return ["; ".join(_write_json(call, "parameters") for call in calls)]

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        return either(_json_grammar(lark, tool, "parameters") for tool in tools)


SYNTAXES = (QwenXml(), Glm("\n"), Glm(""), Granite(), Hermes(), Llama3())

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}

_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in strings
_BEFORE_FIRST = re.compile(r"\s*\[?\s*")
_BEFORE_NEXT = re.compile(r"[\s,;]*(?=\{)")
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]*)"')


def _read_json(text: str) -> tuple[list[Call], str]:
    """Objects in a row or in a list. They are read one by one, so a broken one spares those before it."""
    calls: list[Call] = []
    end, gap = 0, _BEFORE_FIRST.match(text)
    while gap:
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raw = text[gap.end() :].strip()
            return [*calls, _broken(raw, getattr(error, "msg", "it is too large"))], ""
        calls.append(_json_call(value, text[gap.end() : end]))
        gap = _BEFORE_NEXT.match(text, end)
    return calls, text[end:].lstrip(" \n,;]}")


def _json_call(value: Any, raw: str) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return _broken(raw, 'it should be an object with a "name" and "arguments"')
    try:
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = plain(
            _DECODER.decode(arguments) if isinstance(arguments, str) else arguments, "arguments"
        )
        name = plain(value["name"], "the name")
    except (ValueError, RecursionError) as error:
        return _broken(raw, str(error))
    return (
        Call(name, arguments, raw) if isinstance(arguments, dict) else _broken(raw, "arguments is no object")
    )


def _broken(raw: str, reason: str) -> Call:
    name = _NAME.search(raw)
    return Call(name[1] if name else "", {}, raw, f"the call is malformed: {reason}")


def _write_json(call: Call, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


def _json_grammar(lark: Lark, tool: Tool, key: str) -> str:
    schema = tool.schema
    if schema.get("properties") == {}:
        schema = {"additionalProperties": False} | schema
    # Cut where JSON's own tokens end: the lexer is greedy, and a JSON answer may start the same way.
    head = ("{", '"name"', ": ", literal(tool.name), ", ", literal(key), ": ")
    return f'{" ".join(map(literal, head))} {lark.json(schema)} "}}"'


def _bare_arguments(lark: Lark, tool: Tool, head: Callable[[str], str], end: str, closer: str) -> str:
    """Arguments whose strings are not quoted. Each is `head(key)`, its value, and the tag `end`."""
    root = tool.schema
    forms = []
    for form in branches(root, root):
        required, properties, parts = form.get("required", []), form.get("properties", {}), []
        for key in dict.fromkeys([*properties, *required]):
            options = branches(properties.get(key), root)
            if values := [_bare_value(lark, option, root, end, closer) for option in options]:
                parts.append(f"({head(key)} {either(values)}){'' if key in required else '?'}")
        forms.append(" ".join(parts) or literal(""))
    return either(forms)


def _bare_value(lark: Lark, schema: JsonSchema, root: JsonSchema, end: str, closer: str) -> str:
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return lark.ended(either(literal(_bare(choice)) for choice in choices), end)
    if schema.get("type", "string") != "string":
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{lark.json(schema | definitions)} {lark.marker(end)}"
    limits = [text_without([end.strip(), closer])]
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if "pattern" in schema:
        limits.append(search_pattern(schema["pattern"]))
    if schema.get("format") in _FORMATS:
        limits.append(regex(_FORMATS[schema["format"]]))
    return lark.ended(f"({' & '.join(limits)})", end)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
