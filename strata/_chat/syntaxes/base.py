"""What every syntax of tool calls must do, and the reading of a call that is beyond repair."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from strata._chat.lark import Lark
from strata._chat.tools import CheckedTool
from strata._text.guard import Marker
from strata._text.messages import Message

# Characters within which a call shows itself: its opener, a long name and the next tag.
LOOKAHEAD = 256
CUT_OFF = "the reply was cut off before the call ended"

_WORD = re.compile(r"[\w.:/-]+")
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]*)["']""")


class Call(NamedTuple):
    """A call as it is written, not yet compared with any tool."""

    name: str
    arguments: dict[str, Any]
    raw: str = ""
    error: str | None = None


class Source(NamedTuple):
    """A reply from an opener on."""

    text: str
    tools: Mapping[str, CheckedTool]
    ended: bool  # whether this is all of it
    cut_off: bool  # whether it ended before the model ended it
    in_sentence: bool  # whether the opener follows a word and a space, and its line goes on

    @property
    def is_too_short_to_tell(self) -> bool:
        return not self.ended and len(self.text) < LOOKAHEAD


class Block(NamedTuple):
    """The calls in the first `end` characters of a source."""

    calls: list[Call]
    end: int


PROSE = Block([], 0)  # the opener is only text


class Syntax(ABC):
    """A block of calls starts with one of `openers`. Not every syntax writes the `closer`."""

    openers: tuple[str, ...] = ("<tool_call>",)
    closer = "</tool_call>"
    inner_tags: tuple[str, ...] = ()  # markers that are part of a block
    needs_tokens: tuple[str, ...] = ()  # tags that the vocabulary must have as markers
    leading = False  # whether an opener counts only at the start of the answer
    quotes_strings = True  # if not, every value is read as text, and only a schema can tell its type

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.openers, *self.inner_tags, self.closer)

    @property
    @abstractmethod
    def plain_head(self) -> str:
        """A pattern for all that stands before the first argument of a flawless call. It captures `name`."""

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        """How a call to one of these tools starts if the model leaves out its opener."""
        return []

    def call_id(self, given: str) -> str:
        """A call's id in the form that the template insists on."""
        return given

    def adapt(self, turns: list[Message], template: str) -> list[Message]:
        """The history in a form that the template takes. It may change `turns`."""
        return turns

    def adapt_definition(self, definition: dict[str, Any]) -> dict[str, Any]:
        """A tool in a form that the template takes."""
        return definition

    def transcriber(self) -> Callable[[str], str]:
        """A function that turns the pieces of text after `plain_head` into JSON, if they are nearly that."""
        return lambda text: text

    @abstractmethod
    def is_used_by(self, template: str) -> bool: ...

    @abstractmethod
    def read(self, source: Source) -> Block | None:
        """None if later text may change the result, which is never so once the source has ended."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> list[str]:
        """The parts of a `MarkedText`."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[CheckedTool], several: bool) -> str:
        """An expression for one call to any of `tools`, or with `several` for one or more."""

    def after_openers(self, text: str) -> int:
        """Where a block's body starts. A model may repeat the opener, or leave it out."""
        tags = "|".join(re.escape(opener) for opener in self.openers if not opener.startswith("{"))
        found = re.match(rf"(?:(?:{tags})\s*)*", text)
        assert found
        return found.end()

    def next_opener(self, text: str, start: int) -> int:
        """Its position, or the text's length."""
        found = re.compile("|".join(map(re.escape, self.openers))).search(text, start)
        return found.start() if found else len(text)

    def read_unshaped(self, source: Source, start: int, expected: str) -> Block | None:
        """An opener that no call follows is prose, unless it is cut off or a closer pairs with it."""
        text = source.text
        if source.is_too_short_to_tell:
            return None
        if start == 0:
            return PROSE
        word = _WORD.match(text, start)
        first_word = word[0] if word else ""
        starts_like_a_call = text.startswith(("<", "{", "["), start) or first_word in source.tools
        rest = text[start:].strip()
        is_stub = source.cut_off and " " not in rest and (starts_like_a_call or not source.in_sentence)
        if is_stub or (source.ended and rest in source.tools):
            return self.read_broken(source, start, expected, first_word)
        if text[start - 1] != "\n" and (source.in_sentence or not starts_like_a_call):
            return PROSE
        if not source.ended:
            return None
        body, closer, _ = text[start : self.next_opener(text, start)].partition(self.closer)
        names_a_tool = body.endswith("\n") and any(word in source.tools for word in _WORD.findall(body))
        if closer and (starts_like_a_call or names_a_tool):
            return self.read_broken(source, start, expected)
        return PROSE

    def read_broken(self, source: Source, start: int, reason: str, name: str = "") -> Block | None:
        """A call from `start` that cannot be parsed. Any tag may be in a value, so its end is a guess."""
        if not source.ended:
            return None
        text = source.text
        closer = re.escape(self.closer)
        openers = "|".join(map(re.escape, self.openers))
        found = re.compile(rf"(?<=\n){closer}|{closer}(?=\s*(?:{openers}|\Z))").search(text, start)
        last = found.start() if found else text.rfind(self.closer, start)
        if source.cut_off and self.next_opener(text, last + 1) == len(text) and text[last - 1] != "\n":
            last = -1  # that closer is likelier part of a value
        raw = text[start:] if last < 0 else text[start:last]
        error = CUT_OFF if source.cut_off and last < 0 else malformed(reason)
        end = len(text) if last < 0 else last + len(self.closer)
        return Block([Call(name or name_in(raw), {}, raw.strip(), error)], end)


def malformed(reason: str) -> str:
    return f"the call is malformed: {reason}"


def name_in(raw: str) -> str:
    """The tool that broken JSON seems to name."""
    found = _NAME.search(raw)
    return found[1] if found else ""


def with_text_as_thought(turn: Message) -> Message:
    """For templates that have no place for what the model says before a call."""
    if not turn.get("tool_calls") or not turn["content"]:
        return turn
    thought = "\n\n".join(filter(None, [str(turn.get("reasoning_content", "")), turn["content"]]))
    return turn | {"content": "", "reasoning_content": thought, "reasoning": thought, "thinking": thought}


def write_tagged(syntax: Syntax, bodies: Iterable[str]) -> list[str]:
    """Each call on lines of its own between the opener and the closer."""
    parts: list[str] = []
    for body in bodies:
        parts += ["\n", Marker(syntax.openers[0]), f"\n{body}\n", Marker(syntax.closer)]
    return parts[1:]


def tagged_grammar(syntax: Syntax, lark: Lark, body: str, several: bool) -> str:
    """For what `write_tagged` writes."""
    call = lark.rule(rf'{lark.marker(syntax.openers[0])} "\n" {body} "\n" {lark.marker(syntax.closer)}')
    return rf'{call} ("\n" {call})*' if several else call
