"""The source of a stream of one reply."""

from collections.abc import Callable
from functools import partial

from strata._conversation.stream import Source
from strata._conversation.threads import FOR_PROMPTS, within
from strata._conversation.turn import Request, Turn
from strata._events import Event, Reply
from strata._runtime import Runtime, deadline_for


class Replying(Source):
    _turn: Turn  # once it has started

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
        self._cancelled = False
        self._is_counted = True

    def _open(self) -> tuple[Callable[[], Turn], float]:
        """The slow part of starting, which changes nothing and so may run on any thread; and its deadline."""
        self._is_counted = False
        request = self._begin()
        deadline = deadline_for(request.options.get("timeout"))
        return partial(Turn, self._runtime, request, deadline), deadline

    def _submit(self, turn: Turn) -> None:
        self._turn = turn
        turn.start()
        if self._cancelled:
            turn.cancel()

    def start(self) -> None:
        self._submit(within(*self._open()))

    async def start_async(self) -> None:
        self._submit(await FOR_PROMPTS.run(*self._open()))

    def poll(self) -> list[Event]:
        return self._turn.poll()

    async def poll_async(self) -> list[Event]:
        return await self._turn.poll_async()

    def cancel(self) -> None:
        self._cancelled = True
        if hasattr(self, "_turn"):
            self._turn.cancel()

    def commit(self, reply: Reply) -> None:
        self._commit(self._turn.request, reply)

    def close(self, error: BaseException | None) -> None:
        self._release()
        self.cancel()
        if not self._is_counted:
            self._is_counted = True
            self._runtime.counters.count_request(error)
