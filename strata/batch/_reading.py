"""A document's state in the Model: read once, held while it is questioned, and then let go."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from strata._binding.engine import Tokens
from strata._errors import ClosedError
from strata._runtime import Runtime
from strata._scheduling import Pin, PrefixCache
from strata.batch._calls import Calls
from strata.batch._rows import Cost


class Reader:
    def __init__(self, runtime: Runtime, calls: Calls, common: int) -> None:
        """All documents begin with the same `common` tokens, whose state is worth keeping."""
        self._runtime = runtime
        self._calls = calls
        self._common = common
        self._room = threading.Condition()
        self._held = 0  # bytes
        self._finished: list[Tokens] = []

    @contextmanager
    def holding(self, prefix: Tokens) -> Iterator[Cost]:
        """Waits while other documents fill half of the memory, or they would evict each other."""
        engine = self._runtime.engine
        size = engine.bytes_for(len(prefix))
        with self._room:
            self._room.wait_for(lambda: not self._held or self._held + size <= engine.state_limit // 2)
            self._held += size
        pin = Pin()
        try:
            cost = self._calls.read(prefix, pin)
            self.release()  # only now, since the last document lent this one its system message
            yield cost
        finally:
            pin.keys = frozenset()
            with self._room:
                self._finished.append(prefix)
                self._held -= size
                self._room.notify_all()

    def release(self) -> None:
        """Left to itself, the cache would fill with documents that no one will ask about again."""
        with self._room:
            finished = self._finished
            self._finished = []
        with suppress(ClosedError):
            for prefix in finished:
                retire = partial(PrefixCache.retire, prefix=prefix, common=self._common)
                self._runtime.scheduler.call(retire).result()
