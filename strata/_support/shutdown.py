"""Keeps the interpreter from ending a thread in the middle of native code that cannot bear it.

At exit, CPython may end a daemon thread with pthread_exit() when it next asks for the GIL. That unwinds its
stack, which crashes the process if it holds frames of llguidance, pydantic or the engine.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from strata._errors import ClosedError

_POLL_SECONDS = 0.001

# The process of each call in progress, since a fork's child has none of its parent's threads to wait for.
_calls: list[int] = []
_exiting_thread: int | None = None


@contextmanager
def delays_exit() -> Iterator[None]:
    """For work that ends by itself. Once the exit has begun, only the thread that exits may enter."""
    _calls.append(process := os.getpid())
    try:
        if _exiting_thread not in (None, threading.get_ident()):
            raise ClosedError("the interpreter is exiting")
        yield
    finally:
        _calls.remove(process)


@atexit.register
def _await_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while os.getpid() in _calls:
        time.sleep(_POLL_SECONDS)
