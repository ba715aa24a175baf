"""How one thread wakes another."""

from contextlib import suppress
from queue import Empty, SimpleQueue

LONGEST_WAIT = 86400  # seconds; a wait cannot be given infinity


class Bell:
    """Unlike `threading.Event`, it has no lock for Ctrl-C to leave held, or a finalizer to find held."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        """Returns at once if it has rung since the last wait."""
        with suppress(Empty):
            self._rings.get(timeout=min(max(0, seconds), LONGEST_WAIT))
