"""The loop of `Session.run` and `Session.stream_run`, written once for sync and async readers."""

import math
import operator
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import astuple, replace
from typing import Any

from strata._chat.rounds import pending_calls
from strata._conversation.calling import Calling, Step
from strata._conversation.history import History, Input, as_messages
from strata._conversation.options import split_run_options
from strata._conversation.stream import Source, Stream
from strata._conversation.turn import assistant_message
from strata._events import Done, Event, Message, Reply, Timings, Usage
from strata._runtime import POLL_SECONDS, deadline_for
from strata._support.arguments import check_number

MAX_STEPS = 16  # replies; enough for most tasks, and a model that goes in circles is stopped
_SECONDS_TO_STOP = 5.0  # for a cancelled async tool to clean up; one that takes longer is left to itself


class Run(Source):
    """`_loop` decides what happens next. Polling carries that out, in the reader's way of waiting."""

    _calling: Calling  # once it has started

    def __init__(
        self, history: History, given: Input, max_steps: int, options: Mapping[str, Any], *, is_watched: bool
    ) -> None:
        """`is_watched` says that the caller has the stream, and so may cancel it while a tool runs."""
        self._history = history
        self._given = given
        self._max_steps = max_steps
        self._options = options
        self._is_watched = is_watched
        self._holder = object()
        self._steps = self._loop()
        self._stream: Stream | None = None  # of the reply that is being written
        self._cancelled = False

    def _loop(self) -> Generator[Step | Stream, None, None]:
        history = self._history
        history.claim(self._holder)
        own, given_options = split_run_options(self._options)
        options = history.merged(given_options)
        deadline = deadline_for(options.get("timeout"))
        self._calling = calling = Calling(history, own, options, deadline)
        if self._cancelled:
            calling.cancelled = True
        has_limit = deadline < math.inf or own.get("tool_timeout") is not None
        may_block = not (self._is_watched or has_limit or own.get("concurrent_tools"))
        new = _not_yet_added(history.messages, as_messages(self._given))
        reply = _no_reply()
        for _ in range(check_number("max_steps", self._max_steps, int, 1, math.inf)):
            if pending_calls(history.messages + new) and not options.get("continue_final_message"):
                yield 0.0  # starting the stream calls no tool
                history.messages = history.messages + new
                new = []
                calling.inline = may_block and not calling.on_loop
                yield from calling.make_calls(reply.tool_calls)
                if self._cancelled:
                    yield from self._stopping()
                    yield from calling.abandon()
                    reply = replace(reply, finish_reason="cancelled")
                    break
            # A forced call is forced once, across retries too, or the model could never answer.
            follows_results = [message["role"] for message in (new or history.messages)[-1:]] == ["tool"]
            if follows_results and options.get("tool_choice") != "none":
                options["tool_choice"] = None
            remaining = max(0, deadline - time.perf_counter())
            stream = history.stream(new, {**options, "timeout": remaining}, exclusive=False)
            yield stream
            usage = Usage(*map(operator.add, astuple(reply.usage), astuple(stream.reply.usage)))
            reply = replace(stream.reply, usage=usage)
            if reply.finish_reason != "tool_calls":
                break
            new = []
            options["continue_final_message"] = None
        yield Done(reply)

    def _stopping(self) -> Iterator[float]:
        """The waits that it takes for async tools to end."""
        deadline = deadline_for(_SECONDS_TO_STOP)
        while hasattr(self, "_calling") and not self._calling.stop() and time.perf_counter() < deadline:
            yield deadline - time.perf_counter()

    def _next_step(self, on_loop: bool) -> Step | Stream:
        if self._stream:
            return self._stream
        if hasattr(self, "_calling"):
            self._calling.on_loop = on_loop
        step = next(self._steps)
        if isinstance(step, Stream):
            self._stream = step
            if self._cancelled:
                step.cancel()
        return step

    def _relay(self, event: Event) -> list[Event]:
        if not isinstance(event, Done):
            return [event]
        self._stream = None
        return []

    def start(self) -> None:
        step = self._next_step(on_loop=False)
        if isinstance(step, Stream):
            step.__enter__()

    async def start_async(self) -> None:
        step = self._next_step(on_loop=True)
        if isinstance(step, Stream):
            await step.__aenter__()

    def poll(self) -> list[Event]:
        step = self._next_step(on_loop=False)
        if isinstance(step, Stream):
            return self._relay(next(step))
        if isinstance(step, float):
            self._calling.changed.wait(min(step, POLL_SECONDS))
            return []
        return [step]

    async def poll_async(self) -> list[Event]:
        step = self._next_step(on_loop=True)
        if isinstance(step, Stream):
            return self._relay(await anext(step))
        if isinstance(step, float):
            await self._calling.changed.wait_async(step)
            return []
        return [step]

    def cancel(self) -> None:
        self._cancelled = True
        if stream := self._stream:
            stream.cancel()
        if hasattr(self, "_calling"):
            self._calling.cancelled = True
            self._calling.changed.notify()

    def wind_down(self) -> None:
        if hasattr(self, "_calling") and not self._calling.on_loop:  # or this would block the tools' loop
            for seconds in self._stopping():
                self._calling.changed.wait(min(seconds, POLL_SECONDS))

    async def wind_down_async(self) -> None:
        import anyio

        with anyio.CancelScope(shield=True):
            for seconds in self._stopping():
                await self._calling.changed.wait_async(seconds)

    def close(self, error: BaseException | None) -> None:
        try:
            self._steps.close()
            if self._stream:
                self._stream._close()
            if hasattr(self, "_calling"):
                self._calling.abandon()
        finally:
            self._history.release(self._holder)


def _no_reply() -> Reply:
    """What a run returns if it is cancelled before the model has been asked."""
    return Reply(
        text="",
        finish_reason="cancelled",
        usage=Usage(0, 0, 0),
        tokens=[],
        logprobs=None,
        timings=Timings(0, 0, 0, 0, 0),
        message=assistant_message("", "", []),
    )


def _not_yet_added(messages: list[Message], new: list[Message]) -> list[Message]:
    """A run that was interrupted among its tool rounds is repeated with the messages that began it."""
    start = len(messages)
    while start and _is_of_a_round(messages[start - 1]):
        start -= 1
    if start == len(messages):
        return new
    if any(message["role"] != "tool" for message in new):
        opening = len(new)
        while opening and _is_of_a_round(new[opening - 1]):
            opening -= 1
        first = max(0, start - opening)
        return [] if messages[first : first + len(new)] == new else new
    awaited = [call.get("id") for call in pending_calls(messages)]
    return [
        result for result in new if result.get("tool_call_id") in awaited or result not in messages[start:]
    ]


def _is_of_a_round(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
