"""How one thread wakes another, or a task on an event loop."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

LONGEST_WAIT = 86400  # seconds; a wait cannot be given infinity


class Wakeup:
    """For one waiter at a time.

    Unlike `threading.Event`, it has no lock for Ctrl-C to leave held, or a finalizer to find held.
    """

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._wake_task: Callable[[], object] | None = None

    def notify(self) -> None:
        if self._signals.empty():
            self._signals.put(None)
        if wake_task := self._wake_task:
            with suppress(RuntimeError):  # its loop has closed
                wake_task()

    def wait(self, seconds: float) -> None:
        """Returns at once if it was notified since the last wait."""
        with suppress(Empty):
            self._signals.get(timeout=min(max(0, seconds), LONGEST_WAIT))

    async def wait_async(self, seconds: float) -> None:
        """`wait` for asyncio and trio. It takes no thread."""
        import anyio

        notified = anyio.Event()
        self._wake_task = partial(loop_caller(), notified.set)
        try:
            if not self._signals.empty():
                notified.set()
            with anyio.move_on_after(seconds):
                await notified.wait()
        finally:
            self._wake_task = None
        self.wait(0)


def loop_caller() -> Callable[[Callable[[], None]], object]:
    """Lets any thread have this loop call a function. anyio's way makes that thread wait for the loop."""
    import asyncio

    import anyio

    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.get_running_loop().call_soon_threadsafe
    import trio

    return trio.lowlevel.current_trio_token().run_sync_soon
