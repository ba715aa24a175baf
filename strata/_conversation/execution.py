"""A caller's function that runs beside a stream's reader, who is then free to stop waiting for it."""

import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from strata._support.wakeup import Wakeup, loop_caller

_TASKS: set[object] = set()  # asyncio keeps only weak references to its tasks


class Execution:
    """Only the reader's thread calls its methods. It notifies `changed` whenever `advance` has work."""

    def __init__(self, function: Callable[[], Any], is_async: bool, changed: Wakeup) -> None:
        self.is_async = is_async
        self.value: Any = None
        self.error: BaseException | None = None
        self.was_cancelled = False
        self.has_ended = False
        self._function = function
        self._changed = changed
        self._on_loop = False
        self._stop_wanted = False
        self._stop: Callable[[], object] | None = None

    def start(self, *, on_loop: bool, inline: bool = False) -> None:
        """`on_loop` says that the reader is a task. With `inline`, a sync function runs here and now."""
        self._on_loop = on_loop
        if self.is_async and on_loop:
            _spawn(self._await)
        elif self.is_async:  # on a loop of its own, since this thread may be inside one, as in a notebook
            import anyio

            _start_thread(partial(anyio.run, self._await))
        elif inline:
            self._call()
        else:
            _start_thread(self._call)

    def advance(self) -> bool:
        """Whether it is over. A sync function that only wraps an async one goes on as that."""
        if not self.has_ended:
            return False
        if self.is_async or not inspect.isawaitable(self.value):
            return True
        awaitable = self.value
        self._function = lambda: awaitable
        self.is_async = True
        self.has_ended = False
        self.start(on_loop=self._on_loop)
        return False

    def cancel(self) -> None:
        """Nothing can stop a sync function."""
        self._stop_wanted = True
        if stop := self._stop:
            with suppress(RuntimeError):  # its loop has closed
                stop()

    def _call(self) -> None:
        try:
            self.value = self._function()
        except BaseException as error:
            self.error = error
        self._end()

    async def _await(self) -> None:
        import anyio

        try:
            with anyio.CancelScope() as scope:
                self._stop = partial(loop_caller(), scope.cancel)
                if self._stop_wanted:
                    self.was_cancelled = True
                else:
                    self.value = await self._function()
            self.was_cancelled |= scope.cancelled_caught
        except BaseException as error:
            self.error = error
        self._end()

    def _end(self) -> None:
        self.has_ended = True
        self._changed.notify()


def _start_thread(function: Callable[[], None]) -> None:
    """A daemon, or a tool that hangs would keep the program from ending."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(function,), name="strata-tool", daemon=True).start()


def _spawn(function: Callable[[], Awaitable[None]]) -> None:
    """Outside any task group, since one cannot stay open while the reader is handed an event."""
    import asyncio

    import anyio

    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        task = asyncio.ensure_future(function())
        _TASKS.add(task)
        task.add_done_callback(_TASKS.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())
