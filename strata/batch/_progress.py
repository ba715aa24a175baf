"""Counting a job's work, and showing it."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from strata.batch._rows import Row, Summary


class Tally:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._documents = self._answered = self._failed = self._kept = self._read = self._written = 0
        self._bar: Any = None

    def show(self, total: int | None) -> None:
        """Draw a bar on standard error from now on. Without a total it has no time left."""
        from tqdm import tqdm

        pace = 0.1 if sys.stderr.isatty() else 10  # seconds between updates, which would flood a log file
        self._bar = tqdm(total=total, unit="doc", smoothing=0, mininterval=pace, miniters=0)

    def add(self, rows: Sequence[Row], kept: int) -> None:
        """One document's."""
        self._documents += 1
        self._kept += kept
        for row in rows:
            if row["error"] is None:
                self._answered += 1
            else:
                self._failed += 1
            self._read += row["usage"]["prompt_tokens"] - row["usage"]["cached_tokens"]
            self._written += row["usage"]["completion_tokens"]
        if self._bar is not None:
            # A document that took no work says nothing about the time left.
            if not any(row["usage"]["prompt_tokens"] for row in rows):
                self._bar.initial += 1
            rate = (self._read + self._written) / (time.perf_counter() - self._started)
            self._bar.set_postfix_str(f"{rate:,.0f} tokens/s, {self._failed:,} rows failed", refresh=False)
            self._bar.update()

    def tick(self) -> None:
        if self._bar is not None:
            self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self) -> Summary:
        counts = self._documents, self._answered, self._failed, self._kept, self._read, self._written
        return Summary(*counts, time.perf_counter() - self._started)
