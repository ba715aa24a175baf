"""The prefix cache's index: which entries begin like a prompt, and for how long."""

from bisect import bisect

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Sequence, Tokens

_COLUMNS = np.dtype(
    [
        ("key", np.int64),
        ("length", np.int64),
        ("floor", np.int64),  # it serves any length from here up; recurrent state cannot go further back
        ("priority", np.int64),
        ("overlap", np.int64),  # tokens that it shares with the entry before it
    ]
)


def shared_length(a: Tokens, b: Tokens) -> int:
    """Pictures that differ share no row, even if the ids of their first ones agree by chance."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    if not differs.any():
        return length
    length = int(np.argmax(differs))
    while length and a[length - 1] < 0:
        length -= 1
    return length


class Entries:
    """Sorted by their bytes, so that two comparisons tell how much a prompt shares with each.

    Only memory limits their number, so their figures are columns of `table`, which NumPy can search.
    """

    def __init__(self) -> None:
        self.table = np.empty(0, _COLUMNS)
        self.sequences: list[Sequence] = []
        self._bytes: list[bytes] = []

    def __len__(self) -> int:
        return len(self.sequences)

    def tokens(self, index: int) -> Tokens:
        return np.frombuffer(self._bytes[index], np.int32)

    def sharing(self, tokens: Tokens) -> NDArray[np.int64]:
        """For each entry, the length of the prefix that it has in common with `tokens`."""
        at = bisect(self._bytes, np.asarray(tokens, np.int32).tobytes())
        overlaps = self.table["overlap"]
        shared = np.empty(len(self), np.int64)
        if at > 0:
            steps = np.append(overlaps[1:at], shared_length(self.tokens(at - 1), tokens))
            shared[:at] = np.minimum.accumulate(steps[::-1])[::-1]
        if at < len(self):
            steps = np.append(shared_length(self.tokens(at), tokens), overlaps[at + 1 :])
            shared[at:] = np.minimum.accumulate(steps)
        return shared

    def add(self, sequence: Sequence, tokens: Tokens, key: int, priority: int) -> None:
        data = tokens.tobytes()
        at = bisect(self._bytes, data)
        self.table = np.insert(self.table, at, (key, len(tokens), sequence.floor, priority, 0))
        self.sequences.insert(at, sequence)
        self._bytes.insert(at, data)
        for index in range(max(at, 1), min(at + 2, len(self))):
            self.table["overlap"][index] = shared_length(self.tokens(index - 1), self.tokens(index))

    def remove(self, indices: NDArray[np.intp] | list[int]) -> None:
        overlaps = self.table["overlap"]
        for index in indices:  # rising, so that a minimum carries over several neighbours
            if index + 1 < len(overlaps):
                overlaps[index + 1] = min(overlaps[index + 1], overlaps[index])
        self.table = np.delete(self.table, indices)
        for index in reversed(indices):
            del self.sequences[index]
            del self._bytes[index]
