"""The two sections of a reply, the thought and the answer, from text to events."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from strata._chat.calls import understand
from strata._chat.deltas import CallFollower
from strata._chat.rounds import arguments_text
from strata._chat.splitter import Calls, Piece, Splitter
from strata._chat.syntaxes import Syntax
from strata._chat.syntaxes.base import LOOKAHEAD
from strata._chat.tools import CheckedTool
from strata._events import Reasoning, Text, ToolCall, ToolCallDelta
from strata._text import TextStream

Parsed: TypeAlias = Reasoning | Text | ToolCallDelta | ToolCall


class Thought:
    """Calls in it are drafts, and so reasoning, unless they end the reply."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, CheckedTool]) -> None:
        self._tools = tools
        self._quotes_strings = syntax.quotes_strings
        self.splitter = Splitter(syntax, tools, lambda rest: len(rest) > LOOKAHEAD)
        self._calls: list[Piece] = []  # since the last word, with the whitespace around them
        self._line_break = ""  # held, as the template writes one before the closing marker

    def feed(self, text: str) -> list[Parsed]:
        return self._take(self.splitter.feed(text))

    def close(self) -> list[Parsed]:
        """At the closing marker."""
        events = self._take(self.splitter.finish(cut_off=False)) + self._release("")
        self._line_break = ""
        return events

    def cut(self) -> list[Parsed]:
        """At the end of a reply that is cut off."""
        events = self._take(self.splitter.finish(cut_off=True)) + self._release("")
        if self._line_break:
            events.append(Reasoning(self._line_break))
        self._line_break = ""
        return events

    def last_calls(self, must_fit: bool) -> tuple[list[Parsed], list[Piece]]:
        """At the end token: the rest of the reasoning, and the calls after it if the last is whole.

        With `must_fit` the caller was promised valid calls, so faulty ones stay drafts.
        """
        events = self._take(self.splitter.finish(cut_off=False))
        written = [call for piece in self._calls if isinstance(piece, Calls) for call in piece.calls]
        if not written or written[-1].error:
            return events, []
        if must_fit and any(understand(call, self._tools, self._quotes_strings).error for call in written):
            return events, []
        calls = self._calls
        self._calls = []
        self._line_break = ""
        return events, calls

    def open_call(self) -> str:
        """The text of a call to one of the tools that is still being written, if there is one."""
        pieces = self.splitter.preview("")
        last = pieces[-1] if pieces else ""
        if isinstance(last, Calls) and not last.is_whole and last.calls[-1].name in self._tools:
            return last.text
        return ""

    def _take(self, pieces: list[Piece]) -> list[Parsed]:
        events = []
        for piece in pieces:
            if isinstance(piece, Calls) or (self._calls and piece.isspace()):
                self._calls.append(piece)
            else:
                events += self._release(piece)
        return events

    def _release(self, more: str) -> list[Parsed]:
        drafts = (piece.text if isinstance(piece, Calls) else piece for piece in self._calls)
        text = "".join([self._line_break, *drafts, more])
        self._calls = []
        self._line_break = "\n" if text.endswith("\n") else ""
        text = text.removesuffix("\n")
        return [Reasoning(text)] if text else []


class Answer:
    """Separates calls from text, which alone is searched for stop strings."""

    def __init__(
        self,
        syntax: Syntax,
        tools: Mapping[str, CheckedTool],
        stream: TextStream,
        structured: bool,
        begun: str,
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._stream = stream
        self._splitter = Splitter(syntax, tools, self._stops_in, structured, begun)
        self._follower: CallFollower | None = None  # of the text that the splitter holds
        self._is_following = False
        self._space: list[str] = []  # whitespace, which is dropped if only calls follow
        self._follows_call = False
        self._keeps_space = True
        self._spoke = bool(begun)
        self.is_blank = not begun.strip()

    def _stops_in(self, rest: str) -> bool:
        """Whether the text after a call ends the answer. Unless values are quoted, it may be more of one."""
        if self._syntax.quotes_strings:
            return any(stop in rest for stop in self._stream.stops)
        return rest.startswith(tuple(stop.lstrip() for stop in self._stream.stops if not stop.isspace()))

    def feed(self, text: str) -> list[Parsed]:
        self.is_blank &= not text.strip()
        pieces = self._splitter.feed(text)
        return self.take(pieces) + self._follow(text)

    def _follow(self, text: str) -> list[Parsed]:
        """The next piece of the call that is being written, if there is one."""
        if not self._is_following and self._splitter.is_holding:
            self._is_following = True
            text = self._splitter.possible_call
            self._follower = CallFollower(self._syntax, self._tools) if text else None
        delta = self._follower.feed(text) if self._follower and not self._stream.stopped else None
        return [*_shown(self._stream.flush()), delta] if delta else []

    def finish(self, cut_off: bool) -> list[Parsed]:
        events = self.take(self._splitter.finish(cut_off))
        space = "" if self._follows_call else "".join(self._space)
        self._space = []
        return events + _shown(self._stream.release(space) + self._stream.flush())

    def take(self, pieces: list[Piece]) -> list[Parsed]:
        events = []
        for piece in pieces:
            if self._stream.stopped:
                break
            events += self._call(piece) if isinstance(piece, Calls) else self._say(piece)
            self._follower = None
            self._is_following = False
        return events

    def _call(self, block: Calls) -> list[Parsed]:
        self.is_blank = False
        self._follows_call = True
        if not self._spoke:
            self._space = []
        # The text on the two sides of a call stays apart by the whitespace before it, or else after it.
        self._keeps_space = self._spoke and not self._space
        events = _shown(self._stream.flush())
        for index, written in enumerate(block.calls):
            call = understand(written, self._tools, self._syntax.quotes_strings)
            events += concluded(call, None if index else self._follower)
        return events

    def _say(self, text: str) -> list[Parsed]:
        if not self._keeps_space:
            text = text.lstrip()
        words = text.rstrip() if self._tools else text
        shown = ""
        if words:
            shown = self._stream.release("".join(self._space) + words)
            self._space = []
            self._spoke = self._keeps_space = True
            self._follows_call = False
        if space := text[len(words) :]:
            self._space.append(space)
        return _shown(shown)


def concluded(call: ToolCall, follower: CallFollower | None) -> list[Parsed]:
    """The call, after the rest of its arguments if it is sound. Pieces that it belies stay unfinished."""
    rest = "" if call.error else arguments_text(call)
    if follower and follower.name == call.name and (call.error or rest.startswith(follower.sent)):
        call = replace(call, id=follower.id)
        rest = rest.removeprefix(follower.sent)
    return [ToolCallDelta(call.id, call.name, rest), call] if rest else [call]


def _shown(text: str) -> list[Parsed]:
    return [Text(text)] if text else []
