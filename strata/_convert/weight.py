"""Tensors that are rearranged without being read, so that conversion holds a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Weight:
    """A tensor seen as rows along its last axis. `read` fetches the rows with the given numbers."""

    shape: tuple[int, ...]
    read: Callable[[Indices], Floats]

    @classmethod
    def of(cls, values: Floats) -> "Weight":
        return cls(values.shape, lambda rows: values.reshape(-1, values.shape[-1])[rows])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def reshape(self, *shape: int) -> "Weight":
        """The same rows, grouped under other leading axes."""
        return replace(self, shape=shape)

    def map(self, change: Callable[[Floats], Floats]) -> "Weight":
        return Weight(self.shape, lambda rows: change(self.read(rows)))

    def reorder_rows(self, order: Indices) -> "Weight":
        return Weight(self.shape, lambda rows: self.read(order[rows]))

    def reorder_columns(self, order: Indices) -> "Weight":
        return self.map(lambda values: values[:, order])

    def transposed(self) -> "Weight":
        """Each matrix of a stack, transposed. Whole matrices are read, so they should be small."""
        count, height, width = self.shape

        def read(rows: Indices) -> Floats:
            first = int(rows.min()) // width
            last = int(rows.max()) // width
            matrices = self.read(np.arange(first * height, (last + 1) * height)).reshape(-1, height, width)
            return matrices[rows // width - first, :, rows % width]

        return Weight((count, width, height), read)

    def split(self, first: int) -> tuple["Weight", "Weight"]:
        """Cuts a matrix, or each in a stack of them, after its `first` rows."""
        *stack, height, width = self.shape

        def part(start: int, count: int) -> Weight:
            return Weight(
                (*stack, count, width), lambda rows: self.read(rows // count * height + rows % count + start)
            )

        return part(0, first), part(first, height - first)


@dataclass(frozen=True)
class Mxfp4Weight(Weight):
    """One that is quantized already, and is written as it is. `read_blocks` gives rows in GGUF's layout."""

    read_blocks: Callable[[Indices], NDArray[np.uint8]]


def join_rows(*parts: Weight) -> Weight:
    """Matrices of one width, one below the other."""
    starts = np.cumsum([0, *(part.rows for part in parts)])
    width = parts[0].shape[-1]

    def read(rows: Indices) -> Floats:
        owners = np.searchsorted(starts, rows, "right") - 1
        values = np.empty((len(rows), width), np.float32)
        for owner in np.unique(owners):
            owned = owners == owner
            values[owned] = parts[owner].read(rows[owned] - starts[owner])
        return values

    return Weight((int(starts[-1]), width), read)


def join_columns(left: Weight, right: Weight) -> Weight:
    shape = (left.rows, left.shape[-1] + right.shape[-1])
    return Weight(shape, lambda rows: np.hstack([left.read(rows), right.read(rows)]))


def stack(parts: Sequence[Weight]) -> Weight:
    return join_rows(*parts).reshape(len(parts), *parts[0].shape)


def transposed_order(outer: int, inner: int, run: int = 1) -> Indices:
    """The order that turns `outer` groups of `inner` runs into `inner` groups of `outer` runs."""
    return np.arange(outer * inner * run).reshape(outer, inner, run).swapaxes(0, 1).ravel()
