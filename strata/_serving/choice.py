"""One reply on its way to a client: the model's events, with every tool call made safe to send."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from strata import Done, Event, Logprob, Progress, Reasoning, Reply, Text, ToolCall, ToolCallDelta
from strata._chat.rounds import arguments_text
from strata._serving.partial_arguments import PartialArguments
from strata._serving.query import Query


@dataclass(frozen=True, slots=True)
class Call:
    """A whole call. `arguments` are JSON only if there is no `error`. A custom tool's call has `text`."""

    id: str
    name: str
    arguments: str
    error: str | None = None
    text: str | None = None


@dataclass(frozen=True, slots=True)
class CallBegun:
    """`CallContinued` follows any number of times, and then `CallEnded`, with nothing else between."""

    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallContinued:
    arguments: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """`rest` is what is still to be sent of the arguments."""

    call: Call
    rest: str


@dataclass(frozen=True, slots=True)
class Answer:
    """A finished reply. `calls` stand in for its own."""

    reply: Reply
    calls: list[Call]


Piece: TypeAlias = Progress | Reasoning | Text | Call | CallBegun | CallContinued | CallEnded | Answer


class Choice:
    """With `streams_later_calls` off, only the first call of a reply is sent while it is written."""

    def __init__(self, query: Query, streams_later_calls: bool) -> None:
        self._query = query
        self._streams_later_calls = streams_later_calls
        self._text: list[str] = []
        self._calls: list[Call] = []
        self._writing = ""  # the id of the call that `_arguments` belong to
        self._arguments = PartialArguments()
        self._begun: CallBegun | None = None
        self._faulty: ToolCall | None = None  # until it is known whether the token limit cut it off

    def feed(self, event: Event) -> Iterator[Piece]:
        match event:
            case Progress():
                yield event
            case Done(reply):
                yield from self._finish(reply)
            case _ if self._query.only_reads:
                pass
            case Reasoning() | Text():
                yield from self._move_on(to="")
                yield self._say(event)
            case ToolCallDelta():
                yield from self._move_on(to=event.id)
                yield from self._continue(event)
            case ToolCall():
                yield from self._move_on(to=event.id)
                yield from self._end(event)

    def _move_on(self, to: str) -> Iterator[Piece]:
        """Settles all that came before the call with this id."""
        if faulty := self._faulty:
            self._faulty = None
            yield from self._send_whole(faulty)
        if to == self._writing:
            return
        if begun := self._begun:  # what began like a call has turned out to be something else
            yield from self._end(ToolCall(begun.id, begun.name, {}, "", "the call was never finished"))
        self._writing = to
        self._arguments = PartialArguments()

    def _say(self, piece: Reasoning | Text) -> Piece:
        if isinstance(piece, Text):
            self._text.append(piece.text)
        return piece

    def _may_stream(self, name: str) -> bool:
        query = self._query
        if self._calls and not (query.parallel_calls and self._streams_later_calls):
            return False
        return query.streaming and name not in query.tools.unstreamed and name in query.tools.names

    def _continue(self, delta: ToolCallDelta) -> Iterator[Piece]:
        if not (self._begun or self._may_stream(delta.name)):
            return
        if arguments := self._arguments.push(delta.arguments):
            if not self._begun:
                self._begun = CallBegun(delta.id, delta.name)
                yield self._begun
            yield CallContinued(arguments)

    def _end(self, call: ToolCall) -> Iterator[Piece]:
        if reason := self._query.tools.mismatch(call):
            call = dataclasses.replace(call, error=reason)
        if self._begun:
            yield from self._end_begun(self._begun, call)
        elif not call.name:  # no client could answer it
            yield self._say(Text(call.raw))
        elif call.error:
            self._faulty = call
        else:
            yield from self._send_whole(call)

    def _end_begun(self, begun: CallBegun, call: ToolCall) -> Iterator[Piece]:
        sent = self._arguments.sent
        arguments = arguments_text(call)
        if call.error:
            arguments = sent + self._arguments.spoiler() + arguments
        self._calls.append(Call(call.id, begun.name, arguments, call.error))
        self._begun = None
        yield CallEnded(self._calls[-1], arguments.removeprefix(sent))

    def _send_whole(self, call: ToolCall) -> Iterator[Piece]:
        if self._query.parallel_calls or not self._calls:
            text = self._query.tools.text_of(call)
            self._calls.append(Call(call.id, call.name, arguments_text(call), call.error, text))
            yield self._calls[-1]

    def _finish(self, reply: Reply) -> Iterator[Piece]:
        if self._faulty and reply.finish_reason == "length":
            yield self._say(Text(self._faulty.raw))
            self._faulty = None
        yield from self._move_on(to="")
        if self._query.only_reads:
            reply = _without_tokens(reply)
        reason = "stop" if reply.finish_reason == "tool_calls" and not self._calls else reply.finish_reason
        yield Answer(dataclasses.replace(reply, text="".join(self._text), finish_reason=reason), self._calls)


def _without_tokens(reply: Reply) -> Reply:
    usage = dataclasses.replace(reply.usage, completion_tokens=0, reasoning_tokens=0)
    logprobs: list[Logprob] | None = None if reply.logprobs is None else []
    return dataclasses.replace(reply, reasoning="", logprobs=logprobs, usage=usage, finish_reason="length")
