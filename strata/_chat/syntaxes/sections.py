"""The syntaxes of DeepSeek V3 and Kimi K2: a section of calls, each a name and JSON between markers."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import count

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.base import Block, Call, Source, Syntax
from strata._chat.syntaxes.json_calls import DECODER, arguments_grammar, call_with, reason_of
from strata._chat.tools import CheckedTool
from strata._text.guard import MarkedText, Marker
from strata._text.messages import Message

_NAME = r"[\w.:/-]+"


class SectionSyntax(Syntax):
    """`openers` begin the section and a call. Each call is a block, and the `closer` follows the last."""

    inner_tags: tuple[str, str]  # between the name and the arguments, and after those
    _HEAD: str  # from a call's opener to its arguments; it captures `name`
    _TAIL = ""  # between the arguments and the call's end

    @property
    def plain_head(self) -> str:
        section, call = map(re.escape, self.openers)
        return rf"(?:{section}\s*)?{call}\s*{self._HEAD}\{{"

    @abstractmethod
    def _head(self, name: str, number: int) -> list[str]:
        """As it is written."""

    def _head_grammar(self, lark: Lark, name: str) -> str:
        parts = self._head(name, 0)
        return " ".join(lark.marker(part) if isinstance(part, Marker) else literal(part) for part in parts)

    def read(self, source: Source) -> Block | None:
        text = source.text
        start = self.after_openers(text)
        head = re.compile(self._HEAD).match(text, start)
        if head is None:
            expected = f"it should be a name, {self.inner_tags[0]} and a JSON object"
            follower = rf"\{{|{re.escape(self.inner_tags[0])}"
            if near := re.compile(rf"(?:functions\.)?({_NAME}?)(?::\d+)?(?:{follower})").match(text, start):
                return self.read_broken(source, start, expected, near[1])
            return self.read_unshaped(source, start, expected)
        try:
            arguments, end = DECODER.raw_decode(text, head.end())
        except (ValueError, RecursionError) as error:
            return self.read_broken(source, start, reason_of(error), head["name"])
        call = call_with(head["name"], arguments, text[start:end])
        ends = f"{re.escape(self.inner_tags[1])}|{re.escape(self.closer)}"
        if closed := re.compile(rf"\s*(?:```\s*)?(?:{ends})").match(text, end):
            rest = text[closed.end() :].lstrip()
            if rest.startswith(self.closer):
                return Block([call], len(text) - len(rest) + len(self.closer))
            return Block([call], closed.end()) if source.ended or not self.closer.startswith(rest) else None
        if not source.ended:
            return None
        rest = text[end:].strip().lstrip("`").lstrip()
        if self.inner_tags[1].startswith(rest):
            return Block([call], len(text))
        return self.read_broken(source, start, "text follows its JSON", head["name"])

    def read_broken(self, source: Source, start: int, reason: str, name: str = "") -> Block | None:
        """It ends where the next call begins, if one does."""
        end = source.text.find(self.inner_tags[1] + self.openers[1], start)
        if end >= 0:
            source = source._replace(text=source.text[: end + len(self.inner_tags[1])], cut_off=False)
        return super().read_broken(source, start, reason, name)

    def write(self, calls: Sequence[Call]) -> list[str]:
        parts: list[str] = [Marker(self.openers[0])]
        for number, call in enumerate(calls):
            arguments = json.dumps(call.arguments, ensure_ascii=False) + self._TAIL
            parts += [
                Marker(self.openers[1]),
                *self._head(call.name, number),
                arguments,
                Marker(self.inner_tags[1]),
            ]
        return [*parts, Marker(self.closer)]

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        body = either(
            f"{self._head_grammar(lark, tool.name)} {arguments_grammar(lark, tool)}" for tool in tools
        )
        tail = literal(self._TAIL) if self._TAIL else ""
        call = lark.rule(f"{lark.marker(self.openers[1])} {body} {tail} {lark.marker(self.inner_tags[1])}")
        return f"{lark.marker(self.openers[0])} {call}{'+' if several else ''} {lark.marker(self.closer)}"


class Kimi(SectionSyntax):
    """A call's head is its id, `functions.NAME:NUMBER`."""

    openers = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>")
    inner_tags = ("<|tool_call_argument_begin|>", "<|tool_call_end|>")
    closer = "<|tool_calls_section_end|>"
    _HEAD = rf"(?:functions\.)?(?P<name>{_NAME}?)(?::\d+)?\s*<\|tool_call_argument_begin\|>\s*"

    def is_used_by(self, template: str) -> bool:
        return self.inner_tags[0] in template

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"functions.{name}:" for name in names]

    def _head(self, name: str, number: int) -> list[str]:
        return [f"functions.{name}:{number}", Marker(self.inner_tags[0])]

    def _head_grammar(self, lark: Lark, name: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {lark.marker(self.inner_tags[0])}"

    def adapt(self, turns: list[Message], template: str) -> list[Message]:
        """The template writes ids as they are given, and the model reads the name from them."""
        numbers = count()
        ids: dict[object, list[str]] = {}
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                given = str(call.get("id"))
                call["id"] = self._head(call["function"]["name"], next(numbers))[0]
                ids.setdefault(given, []).append(call["id"])
            if turn["role"] == "tool" and (waiting := ids.get(str(turn.get("tool_call_id")))):
                turn["tool_call_id"] = waiting.pop(0)
        return turns


class DeepSeek(SectionSyntax):
    """Before V3.1, the name comes after `function` and the separator, and the JSON is `fenced`."""

    openers = ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>")
    inner_tags = ("<｜tool▁sep｜>", "<｜tool▁call▁end｜>")
    closer = "<｜tool▁calls▁end｜>"
    _HEAD = rf"(?:function<｜tool▁sep｜>(?=\w))?(?P<name>{_NAME})\s*(?:<｜tool▁sep｜>|```json)\s*"

    def __init__(self, *, fenced: bool) -> None:
        self._fenced = fenced
        self._TAIL = "\n```" if fenced else ""

    def is_used_by(self, template: str) -> bool:
        return self.inner_tags[0] in template and self._fenced == ("```json" in template)

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [name + self.inner_tags[0] for name in (["function"] if self._fenced else names)]

    def _head(self, name: str, number: int) -> list[str]:
        separator = Marker(self.inner_tags[0])
        return ["function", separator, f"{name}\n```json\n"] if self._fenced else [name, separator]

    def adapt(self, turns: list[Message], template: str) -> list[Message]:
        """DeepSeek's own templates take the arguments as text."""
        for call in (call for turn in turns for call in turn.get("tool_calls", ())):
            call.setdefault("type", "function")
            if not re.search(r"arguments'?\]?\s*\|\s*tojson", template):
                text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                call["function"]["arguments"] = MarkedText(text)
        return turns
