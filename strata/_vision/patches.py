"""A tile's pixels as the values of the tower's rows."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._vision.layouts import Pixels
from strata.architectures._tower import CHANNELS, Tower

Floats = NDArray[np.float32]

_ROPE_BASE = 10000.0
_BRIGHTEST = 255


class Patches:
    """For one thread."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._grid = (0, 0)
        self._places = np.empty(
            (0, 0), np.float32
        )  # of the last grid, which the next tile most often has too

    @cached_property
    def _table(self) -> Floats:
        return self._tower.position_table()

    def values(self, pixels: Pixels) -> Floats:
        tower = self._tower
        patch = tower.patch
        lines, columns = (side // patch for side in pixels.shape[:2])
        if self._grid != (lines, columns):
            self._places = self._in_blocks(self._places_of(lines, columns))
            self._grid = lines, columns
        squares = pixels.reshape(lines, patch, columns, patch, CHANNELS).transpose(0, 2, 4, 1, 3)
        flat = self._in_blocks(squares.reshape(lines, columns, -1))
        values = np.empty((len(flat), flat.shape[1] + self._places.shape[1]), np.float32)
        scaled = values[:, : flat.shape[1]]
        np.multiply(flat, np.repeat(1 / (_BRIGHTEST * tower.deviation), patch**2), out=scaled)
        scaled -= np.repeat(tower.mean / tower.deviation, patch**2)
        values[:, flat.shape[1] :] = self._places
        return values

    def _in_blocks(self, grid: NDArray[Any]) -> NDArray[Any]:
        """[lines, columns, width] as rows: block by block, and line by line within a block."""
        merge = self._tower.merge
        lines, columns, width = grid.shape
        blocks = grid.reshape(lines // merge, merge, columns // merge, merge, width)
        return blocks.swapaxes(1, 2).reshape(-1, width)

    def _places_of(self, lines: int, columns: int) -> Floats:
        """Each patch's position embedding, and then the cosines and sines of its angles."""
        positions = _stretched(_stretched(self._table, lines).swapaxes(0, 1), columns).swapaxes(0, 1)
        pairs = self._tower.turning // 4  # of each axis
        rates = np.float32(_ROPE_BASE) ** -(np.arange(pairs, dtype=np.float32) / max(pairs, 1))
        places = np.moveaxis(np.indices((lines, columns), np.float32), 0, -1)
        angles = (places[..., None] * rates).reshape(lines, columns, 2 * pairs)
        return np.dstack([positions, np.cos(angles), np.sin(angles)])


def _stretched(table: Floats, count: int) -> Floats:
    """Interpolates along the first axis, whose two ends stay as they are."""
    places = np.linspace(0, len(table) - 1, count)
    below = places.astype(np.intp)
    above = np.minimum(below + 1, len(table) - 1)
    shares = (places - below).astype(np.float32)[:, None, None]
    stretched: Floats = table[below] * (1 - shares) + table[above] * shares
    return stretched
