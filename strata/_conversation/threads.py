"""Work that takes time, kept off an event loop or within a deadline. Mere waiting needs no thread."""

import contextvars
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from strata._runtime import POLL_SECONDS, timed_out
from strata._support.wakeup import Wakeup

if TYPE_CHECKING:
    from anyio import CapacityLimiter
    from anyio.lowlevel import RunVar

T = TypeVar("T")


class Threads:
    """At most `count` threads for each event loop. They do not count against the host application's own."""

    def __init__(self, count: int) -> None:
        self._count = count

    @cached_property
    def _limiter(self) -> "RunVar[CapacityLimiter]":
        from anyio.lowlevel import RunVar

        return RunVar("strata")

    async def run(self, function: Callable[[], T], deadline: float = math.inf) -> T:
        """A cancellation or the deadline returns at once, and leaves `function` to finish unheard."""
        import anyio

        limiter = self._limiter.get(None)
        if limiter is None:
            limiter = anyio.CapacityLimiter(self._count)
            self._limiter.set(limiter)
        with anyio.move_on_after(deadline - time.perf_counter()):
            return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)
        raise timed_out()


# The kinds are apart so that long prompts and slow disks never hold up running streams. The work mostly
# holds the GIL, so threads add no speed: there are several only so that short tasks can pass a long one.
FOR_PROMPTS = Threads(8)
FOR_REPLIES = Threads(4)
FOR_FILES = Threads(4)


class Task(Future[T]):
    """A function that starts at once on a thread of its own, in the caller's context."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._ended = Wakeup()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._work, function), name="strata-task").start()

    def _work(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:
            self.set_exception(error)
        self._ended.notify()

    def wait(self, deadline: float = math.inf) -> None:
        while not self.done():
            if time.perf_counter() > deadline:
                raise timed_out()
            self._ended.wait(min(POLL_SECONDS, deadline - time.perf_counter()))


def within(function: Callable[[], T], deadline: float) -> T:
    """Returns by the deadline even if `function` is in a library that cannot be interrupted."""
    if deadline == math.inf:
        return function()
    task = Task(function)
    task.wait(deadline)
    return task.result()
