"""How one thread wakes another."""

from contextlib import suppress
from queue import Empty, SimpleQueue

LONGEST_WAIT = 86400  # seconds; a wait cannot be given infinity


class Wakeup:
    """Unlike `threading.Event`, it has no lock for Ctrl-C to leave held, or a finalizer to find held."""

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()

    def notify(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, seconds: float) -> None:
        """Returns at once if it was notified since the last wait."""
        with suppress(Empty):
            self._signals.get(timeout=min(max(0, seconds), LONGEST_WAIT))
