"""The pictures in a job's prompt. Each is encoded only when its rows are about to be read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Sight(ABC):
    """One picture at its place in one prompt. Only the scheduler's worker calls it."""

    def __init__(self, positions: NDArray[np.intp]) -> None:
        self.positions = positions  # of its rows, ascending

    @abstractmethod
    def poll(self) -> NDArray[np.float32] | None:
        """Its rows. If they are not there yet, it starts on them, and wakes the scheduler when they are."""

    @abstractmethod
    def release(self) -> None:
        """Drops its rows, or stops the work on them."""


def are_encoded(sights: Sequence[Sight], start: int, end: int) -> bool:
    """Whether all pictures in a stretch of the prompt have their rows. The others are started."""
    rows = [sight.poll() for sight in sights if sight.positions[-1] >= start and sight.positions[0] < end]
    return all(each is not None for each in rows)


def rows_between(sights: Sequence[Sight], start: int, end: int) -> NDArray[np.float32] | None:
    """Those of a stretch whose pictures are encoded."""
    found = []
    for sight in sights:
        first, last = np.searchsorted(sight.positions, (start, end))
        if first < last and (rows := sight.poll()) is not None:
            found.append(rows[first:last])
    return np.concatenate(found) if found else None


def release_before(sights: Sequence[Sight], end: int) -> None:
    for sight in sights:
        if sight.positions[-1] < end:
            sight.release()
