"""Events as they happen, for sync and async code alike."""

from abc import ABC, abstractmethod
from collections import deque
from types import TracebackType
from typing import Self

from strata._errors import ClosedError
from strata._events import Done, Event, Reply


class Source(ABC):
    """The work behind a Stream."""

    @abstractmethod
    def start(self) -> None:
        """Raises whatever is wrong with the request."""

    @abstractmethod
    async def start_async(self) -> None: ...

    @abstractmethod
    def poll(self) -> list[Event]:
        """Wait a little, and return what has happened since the last call. `Done` comes last."""

    @abstractmethod
    async def poll_async(self) -> list[Event]: ...

    @abstractmethod
    def cancel(self) -> None:
        """From any thread, at any time. Polling then soon reaches `Done`."""

    def commit(self, reply: Reply) -> None:  # noqa: B027 (it is optional)
        """The reader has reached `Done`."""

    def wind_down(self) -> None:  # noqa: B027
        """Before `close`, where there is time to wait for the work to stop."""

    async def wind_down_async(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Stop and let go, without waiting. It may be called twice, or without `start`."""


class Stream:
    """Iterate it for events, of which the last is `Done`.

    Use `with` or `async with`: entering raises any error in the request, and leaving before `Done` stops the
    compute and undoes the reply.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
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
        self._source.cancel()

    def _close(self, error: BaseException | None = None) -> None:
        self._started = True
        self._over = True
        self._source.close(error)

    def _end(self, error: BaseException | None = None) -> None:
        try:
            self._source.wind_down()
        finally:
            self._close(error)

    async def _end_async(self, error: BaseException | None = None) -> None:
        try:
            if not isinstance(error, GeneratorExit):  # a coroutine that is being closed may not wait
                await self._source.wind_down_async()
        finally:
            self._close(error)

    def __del__(self) -> None:
        if getattr(self, "_started", False) and not self._over:  # Ctrl-C can cut `__init__` short
            self._close()

    def _pop(self) -> Event:
        event = self._events.popleft()
        if isinstance(event, Done):
            self._source.commit(event.reply)
            self._reply = event.reply
            self._close()
        return event

    def __enter__(self) -> Self:
        try:
            if not self._started:
                self._started = True
                self._source.start()
            return self
        except BaseException as error:
            self._close(error)
            raise

    async def __aenter__(self) -> Self:
        try:
            if not self._started:
                self._started = True
                await self._source.start_async()
            return self
        except BaseException as error:
            self._close(error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._cancelled and error is None:  # what is left comes at once
                for _ in self:
                    pass
        finally:
            self._end()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        import anyio

        if self._cancelled and error is None:
            with anyio.CancelScope(shield=True):
                async for _ in self:
                    pass
        await self._end_async(error if isinstance(error, GeneratorExit) else None)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self.__enter__()
        if self._over:
            raise StopIteration
        try:
            while not self._events:
                self._events += self._source.poll()
            return self._pop()
        except BaseException as error:
            self._end(error)
            raise

    async def __anext__(self) -> Event:
        await self.__aenter__()
        if self._over:
            raise StopAsyncIteration
        try:
            while not self._events:
                self._events += await self._source.poll_async()
            return self._pop()
        except BaseException as error:
            await self._end_async(error)
            raise


def finish(stream: Stream) -> Reply:
    with stream:
        for _ in stream:
            pass
    return stream.reply


async def finish_async(stream: Stream) -> Reply:
    async with stream:
        async for _ in stream:
            pass
    return stream.reply
