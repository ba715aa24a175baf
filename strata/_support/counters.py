"""Totals of a Model's requests, which any thread may add to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Counters:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a dropped stream is counted by a finalizer, which may run anywhere
        self.generated_tokens = 0
        self.finished_requests = 0
        self.failed_requests = 0

    def count_tokens(self, count: int) -> None:
        with self._lock:
            self.generated_tokens += count

    def count_request(self, error: BaseException | None) -> None:
        """Ctrl-C and cancellation are no `Exception`s, and no failures."""
        with self._lock:
            if isinstance(error, Exception):
                self.failed_requests += 1
            else:
                self.finished_requests += 1

    @contextmanager
    def request(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.count_request(error)
            raise
        self.count_request(None)
