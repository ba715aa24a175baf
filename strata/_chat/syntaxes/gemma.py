"""The syntax of Gemma 4: JSON, but for bare keys, and strings that stand unescaped between two markers."""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from strata._chat.lark import Lark, either, literal
from strata._chat.syntaxes.base import PROSE, Block, Call, Source, Syntax, with_text_as_thought
from strata._chat.syntaxes.gemma_grammar import QUOTE, ValueGrammar, write_value
from strata._chat.syntaxes.json_calls import DECODER, call_with, reason_of
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker
from strata._text.messages import Message

_HEAD = re.compile(r"call:(?P<name>[\w.:/-]+)\s*(?=\{)")
_EXPECTED = "it should be call:NAME{KEY:VALUE,...}"
_PUNCTUATION = re.compile(r"[\s{}\[\],:]")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_BARE_KEY = re.compile(r'([^\s{}\[\],:<"][^{}\[\],:<\n]*+)(?=:)')
_BARE_VALUE = re.compile(r"[\w.+-]++(?=.)", re.DOTALL)
_WORDS = {"None": "null"}  # as the template writes it


class Transcriber:
    """Turns the text from a call's opening brace on into JSON, as far as it has come."""

    def __init__(self) -> None:
        self.unread = ""
        self.is_done = False
        self._open: list[str] = []  # brackets
        self._last = ""  # the last punctuation
        self._in_string = False

    def __call__(self, text: str) -> str:
        text = self.unread + text
        position = 0
        written = []
        while position < len(text) and not self.is_done and (found := self._next(text, position)):
            written.append(found[0])
            position = found[1]
        self.unread = text[position:]
        return "".join(written)

    def _next(self, text: str, start: int) -> tuple[str, int] | None:
        if text.startswith(QUOTE, start):
            self._in_string = not self._in_string
            return '"', start + len(QUOTE)
        if self._in_string:
            end = text.find(QUOTE, start)
            if end < 0:  # the text may end in the middle of the marker
                starts = range(max(start, len(text) - len(QUOTE)), len(text) + 1)
                end = next(place for place in starts if QUOTE.startswith(text[place:]))
            return (json.dumps(text[start:end], ensure_ascii=False)[1:-1], end) if end > start else None
        if found := _PUNCTUATION.match(text, start):
            self._note(found[0])
            return found[0], found.end()
        if found := _JSON_STRING.match(text, start):
            return found[0], found.end()
        if self._open[-1:] == ["{"] and self._last in "{,":
            found = _BARE_KEY.match(text, start)
            return found and (json.dumps(found[1].strip(), ensure_ascii=False), found.end())
        found = _BARE_VALUE.match(text, start)
        return found and (_WORDS.get(found[0], found[0]), found.end())

    def _note(self, mark: str) -> None:
        if mark in "{[":
            self._open.append(mark)
        elif mark in "}]":
            del self._open[-1:]
            self.is_done = not self._open
        if not mark.isspace():
            self._last = mark


class Gemma(Syntax):
    """`<|tool_call>call:NAME{key:<|"|>text<|"|>,count:3}<tool_call|>`."""

    openers = ("<|tool_call>",)
    closer = "<tool_call|>"
    inner_tags = (QUOTE,)

    @property
    def plain_head(self) -> str:
        return r"<\|tool_call>call:(?P<name>[\w.:/-]+)\{"

    def transcriber(self) -> Callable[[str], str]:
        transcriber = Transcriber()
        transcriber("{")
        return transcriber

    def is_used_by(self, template: str) -> bool:
        return self.openers[0] in template and QUOTE in template

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"call:{name}{{" for name in names]

    def adapt(self, turns: list[Message], template: str) -> list[Message]:
        """Its template puts a turn's text after the results of its calls, and ends the model's turn there."""
        return list(map(with_text_as_thought, turns))

    def read(self, source: Source) -> Block | None:
        text = source.text
        start = self.after_openers(text)
        if start == 0 and self.closer not in text:  # with neither tag it is only text
            return PROSE if source.ended else None
        head = _HEAD.match(text, start)
        if head is None:
            if text.startswith("call:", start) and not source.is_too_short_to_tell:
                return self.read_broken(source, start, _EXPECTED)
            return self.read_unshaped(source, start, _EXPECTED)
        transcriber = Transcriber()
        try:
            arguments = DECODER.decode(transcriber(text[head.end() :]))
        except (ValueError, RecursionError) as error:
            reason = _EXPECTED if isinstance(error, json.JSONDecodeError) else reason_of(error)
            return self.read_broken(source, start, reason, head["name"])
        end = len(text) - len(transcriber.unread)
        call = call_with(head["name"], arguments, text[start:end])
        rest = transcriber.unread.lstrip()
        if rest.startswith(self.closer):
            return Block([call], len(text) - len(rest) + len(self.closer))
        if source.ended and self.closer.startswith(rest):
            return Block([call], len(text))
        return self.read_broken(source, start, "text follows its arguments", head["name"])

    def write(self, calls: Sequence[Call]) -> list[str]:
        parts: list[str] = []
        for call in calls:
            parts += [
                Marker(self.openers[0]),
                f"call:{call.name}",
                *write_value(call.arguments),
                Marker(self.closer),
            ]
        return parts

    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        body = either(
            f"{literal(f'call:{tool.name}')} {ValueGrammar(lark, tool).arguments()}" for tool in tools
        )
        call = lark.rule(f"{lark.marker(self.openers[0])} {body} {lark.marker(self.closer)}")
        return f"{call}+" if several else call
