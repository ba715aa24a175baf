"""A reply as it is generated, for sync and async code alike."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Self

from strata._conversation.threads import FOR_PROMPTS, within
from strata._conversation.turn import Request, Turn
from strata._errors import ClosedError
from strata._events import Done, Event, Reply
from strata._runtime import Runtime, deadline_for


class Stream:
    """Iterate it for `Progress`, `Reasoning`, `Text` and `ToolCall` events, and last of all `Done`.

    Use `with` or `async with`: entering raises any error in the request, and leaving before `Done` stops the
    compute and undoes the turn.
    """

    def __init__(
        self,
        runtime: Runtime,
        begin: Callable[[], Request],
        commit: Callable[[Request, Reply], None] = lambda request, reply: None,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        """`release` undoes `begin`. It may be called twice, or after a `begin` that failed or never ran."""
        self._runtime = runtime
        self._begin = begin
        self._commit = commit
        self._release = release
        self._turn: Turn | None = None
        self._events: deque[Event] = deque()
        self._reply: Reply | None = None
        self._started = False
        self._cancelled = False
        self._over = False

    @property
    def reply(self) -> Reply:
        """The finished reply."""
        if self._reply is not None:
            return self._reply
        if self._over:
            raise ClosedError("the stream was left before its end")
        raise RuntimeError("the stream has not ended")

    def cancel(self) -> None:
        """Stop, from any thread, and keep what there is as a reply whose finish reason is "cancelled"."""
        self._cancelled = True
        if turn := self._turn:
            turn.cancel()

    def _end(self) -> None:
        self._started = True
        self._over = True
        self._release()
        if self._turn:
            self._turn.cancel()

    def __del__(self) -> None:
        if getattr(self, "_started", False) and not self._over:  # Ctrl-C can cut `__init__` short
            self._end()

    def _open(self) -> tuple[Callable[[], Turn], float]:
        """The slow part of starting, which changes nothing and so may run on any thread; and its deadline."""
        self._started = True
        request = self._begin()
        deadline = deadline_for(request.options.get("timeout"))
        return partial(Turn, self._runtime, request, deadline), deadline

    def _start(self, turn: Turn) -> None:
        self._turn = turn
        turn.start()
        if self._cancelled:
            turn.cancel()

    def _pop(self, turn: Turn) -> Event:
        event = self._events.popleft()
        if isinstance(event, Done):
            self._commit(turn.request, event.reply)
            self._reply = event.reply
            self._end()
        return event

    def __enter__(self) -> Self:
        try:
            if not self._started:
                self._start(within(*self._open()))
            return self
        except BaseException:
            self._end()
            raise

    async def __aenter__(self) -> Self:
        try:
            if not self._started:
                self._start(await FOR_PROMPTS.run(*self._open()))
            return self
        except BaseException:
            self._end()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._cancelled and error is None:
                self._drain()  # a cancelled turn has nothing left to wait for
        finally:
            self._end()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self.__enter__()
        if self._over or not self._turn:
            raise StopIteration
        try:
            while not self._events:
                self._events += self._turn.poll()
            return self._pop(self._turn)
        except BaseException:
            self._end()
            raise

    async def __anext__(self) -> Event:
        await self.__aenter__()
        if self._over or not self._turn:
            raise StopAsyncIteration
        try:
            while not self._events:
                self._events += await self._turn.poll_async()
            return self._pop(self._turn)
        except BaseException:
            self._end()
            raise

    def _drain(self) -> None:
        for _ in self:
            pass


def finish(stream: Stream) -> Reply:
    with stream:
        stream._drain()
    return stream.reply


async def finish_async(stream: Stream) -> Reply:
    async with stream:
        async for _ in stream:
            pass
    return stream.reply
