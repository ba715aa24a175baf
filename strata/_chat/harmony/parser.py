"""A Harmony reply's tokens to reasoning, text and tool calls. Its markers are tokens, and never spelled."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from strata._chat.calls import understand
from strata._chat.deltas import CallFollower
from strata._chat.dialect import Phase
from strata._chat.harmony.tokens import Harmony
from strata._chat.sections import Parsed, concluded
from strata._chat.syntaxes import Call, Syntax
from strata._chat.syntaxes.base import CUT_OFF, LOOKAHEAD
from strata._chat.syntaxes.json_calls import call_with
from strata._chat.tools import CheckedTool
from strata._chat.unfinished import Unfinished
from strata._events import Reasoning, Text
from strata._text import TextStream, Tokenizer

_RECIPIENT = r"to=(?:functions\.)?([\w.:/-]*)"
_CHANNEL = r"<\|channel\|>\s*(\w*)"
_HEADER = re.compile(
    rf"(?:\s*(?:assistant\b|{_RECIPIENT}|{_CHANNEL}|<\|constrain\|>\s*\w*|(?<=\s)(?:json|code)\b))*\s*"
)


class Part(Enum):
    HEADER = auto()
    THOUGHT = auto()
    ANSWER = auto()
    CALL = auto()


def first_part(continues: Unfinished | None) -> Part:
    if continues is None:
        return Part.HEADER
    return Part.THOUGHT if continues.phase is Phase.THOUGHT else Part.ANSWER


class HarmonyParser:
    """Has the methods of `ReplyParser`. Commentary for the user is text, like the final answer."""

    def __init__(
        self,
        harmony: Harmony,
        syntax: Syntax,
        tokenizer: Tokenizer,
        tools: Mapping[str, CheckedTool],
        stop: Sequence[str],
        part: Part,
    ) -> None:
        self._harmony = harmony
        self._syntax = syntax
        self._tokenizer = tokenizer
        self._tools = tools
        self._decoder = TextStream(tokenizer, (), continuation=True)
        self._text = TextStream(tokenizer, stop, continuation=True)
        self._part = part
        self._held: list[str] = []  # a header, or a call's arguments
        self._recipient = ""
        self._follower: CallFollower | None = None
        self._written = {part} - {Part.HEADER}  # the kinds of message that have had more than whitespace
        self._gap = ""  # between two messages of one kind
        self._has_resumed = False
        self._count = 0
        self._events: list[Parsed] = []
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    @property
    def stop_string(self) -> str | None:
        return self._text.matched

    def push(self, token_id: int) -> list[Parsed]:
        harmony = self._harmony
        self._count += 1
        was_thinking = self._part is Part.THOUGHT
        opens_header = token_id == harmony.channel and self._part is not Part.HEADER
        if self.stopped or token_id >= self._tokenizer.size:
            pass
        elif token_id in (harmony.end, harmony.start) or opens_header:
            self._close(cut_off=False)
            self._route("<|channel|>" * opens_header)
        elif token_id == harmony.message and self._part is Part.HEADER:
            self._route(self._decoder.flush())
            self._open("".join(self._held))
        else:
            self._route(self._decoder.push(token_id))
        has_answered = bool(self._written - {Part.THOUGHT})
        if (was_thinking or self._part is Part.THOUGHT) and not has_answered:
            self.reasoning_tokens = self._count
        return self._take_events()

    def resumption(self) -> list[int] | None:
        """At the end token: None if the reply is over, or else the tokens that begin one more message."""
        is_calling = self._part is Part.CALL or "to=" in "".join(self._held)
        if self._has_resumed or is_calling or self._written != {Part.THOUGHT}:
            return None
        self._has_resumed = True
        is_closed = self._part is Part.HEADER and not any(self._held)
        return [*([] if is_closed else [self._harmony.end]), *self._harmony.next_message]

    def finish(self, cut_off: bool) -> list[Parsed]:
        self._close(cut_off)
        self._show(self._text.flush())
        return self._take_events()

    def _take_events(self) -> list[Parsed]:
        events = self._events
        self._events = []
        return events

    def _open(self, header: str) -> None:
        channel = re.search(_CHANNEL, header)
        recipient = re.search(_RECIPIENT, header)
        self._held = []
        # With no tools there is no one to call, and the model has only thought aloud.
        if recipient and recipient[1] != "assistant":
            self._part = Part.CALL if self._tools else Part.THOUGHT
        else:
            self._part = Part.THOUGHT if channel and channel[1] == "analysis" else Part.ANSWER
        self._gap = "\n\n" if self._part in self._written else ""
        if recipient and self._part is Part.CALL:
            self._show(self._text.flush())
            self._recipient = recipient[1]
            self._follower = CallFollower(self._syntax, self._tools)
            self._follower.feed(f"{self._recipient} ")

    def _open_without_marker(self, cut_off: bool) -> None:
        """What has stopped looking like a header is the message."""
        text = "".join(self._held)
        header = _HEADER.match(text)
        assert header
        body = text[header.end() :]
        if cut_off and body.strip() and ("assistant".startswith(body) or "to=".startswith(body)):
            body = ""
        has_markers = "<|" in header[0] or "to=" in header[0] or not body
        self._open(header[0] if has_markers else "")
        self._route(body if has_markers else text)

    def _close(self, cut_off: bool) -> None:
        self._route(self._decoder.flush())
        if self._part is Part.HEADER and any(self._held):
            self._open_without_marker(cut_off)
        if self._part is Part.CALL and not self.stopped:
            raw = "".join(self._held).strip()
            call = call_with(self._recipient, raw, raw)._replace(name=self._recipient)
            if cut_off and (call.error or not raw):
                call = Call(self._recipient, {}, raw, CUT_OFF)
            self._events += concluded(understand(call, self._tools, quotes_strings=True), self._follower)
            self._written.add(Part.CALL)
        self._part = Part.HEADER
        self._held = []

    def _route(self, text: str) -> None:
        if not text:
            return
        if self._part is Part.HEADER:
            self._held.append(text)
            if sum(map(len, self._held)) > LOOKAHEAD:
                self._open_without_marker(cut_off=False)
            return
        if self._part is Part.CALL:
            self._held.append(text)
            if self._follower and (delta := self._follower.feed(text)):
                self._events.append(delta)
            return
        if not text.isspace():
            self._written.add(self._part)
        if self._part is Part.THOUGHT:
            self._events.append(Reasoning(self._gap + text))
        else:
            self._show(self._text.release(self._gap + text))
        self._gap = ""

    def _show(self, text: str) -> None:
        if text:
            self._events.append(Text(text))
