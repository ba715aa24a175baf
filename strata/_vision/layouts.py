"""How each family resizes and cuts a picture, and where its rows lie. Sizes are (width, height)."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata._binding.native import lib
from strata.architectures._tower import MOST_ROWS, TILED, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
Pixels = NDArray[np.uint8]  # [y, x, channel]

_FEWEST_ROWS = 64  # of a whole picture; a smaller one is enlarged
_LONGEST_RATIO = 200  # of its sides
_AROUND = "<fake_token_around_image>"


class Cut(NamedTuple):
    tiles: list[Size]  # in patches; the tower sees each by itself
    text: str  # what takes the place of the template's placeholder, with one placeholder for each tile
    moves: NDArray[np.int32]  # for each row of the text model, where it lies: STRATA_NEXT and so on


class Layout(ABC):
    def __init__(self, tower: Tower) -> None:
        self._tower = tower

    @abstractmethod
    def cut(self, size: Size) -> Cut: ...

    @abstractmethod
    def tiles(self, image: "Image") -> list[Pixels]: ...


class Whole(Layout):
    """Qwen's: one tile, of nearly the picture's own size, whose rows lie on a grid."""

    def _resized(self, size: Size) -> Size:
        if max(size) > _LONGEST_RATIO * min(size):
            raise ValueError(f"a picture's long side may be at most {_LONGEST_RATIO} times its short side")
        unit = self._tower.patch * self._tower.merge
        area = size[0] * size[1]
        rows = [round(side / unit) for side in size]
        if rows[0] * rows[1] > MOST_ROWS:
            shrinking = math.sqrt(area / (MOST_ROWS * unit**2))
            rows = [max(1, math.floor(side / shrinking / unit)) for side in size]
        elif rows[0] * rows[1] < _FEWEST_ROWS:
            growth = math.sqrt(_FEWEST_ROWS * unit**2 / area)
            rows = [math.ceil(side * growth / unit) for side in size]
        return rows[0] * unit, rows[1] * unit

    def cut(self, size: Size) -> Cut:
        tower = self._tower
        columns, lines = (side // tower.patch for side in self._resized(size))
        moves = np.full((lines // tower.merge, columns // tower.merge), lib.STRATA_NEXT_COLUMN, np.int32)
        moves[:, 0] = lib.STRATA_NEXT_LINE
        moves[0, 0] = lib.STRATA_NEXT
        return Cut([(columns, lines)], tower.projector.placeholder, moves.ravel())

    def tiles(self, image: "Image") -> list[Pixels]:
        from PIL.Image import Resampling

        return [np.asarray(image.resize(self._resized(image.size), Resampling.BICUBIC))]


class Tiled(Layout):
    """SmolVLM's: square tiles, and then the whole picture as one more. Their rows lie in line, like text."""

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """The picture is scaled to the first, and then stretched to the second, which is whole tiles."""
        tile = self._tower.tile
        long = self._tower.longest_side
        short = _short_side(size, long)
        short = max(1, short + short % 2)
        scaled = (long, short) if size[0] >= size[1] else (short, long)
        long = math.ceil(long / tile) * tile
        short = max(1, math.ceil(_short_side(scaled, long) / tile)) * tile
        return scaled, (long, short) if scaled[0] >= scaled[1] else (short, long)

    def cut(self, size: Size) -> Cut:
        tower = self._tower
        rows = tower.projector.placeholder
        columns, lines = (side // tower.tile for side in self._sizes(size)[1])
        count = columns * lines if columns * lines > 1 else 0
        text = ""
        for index in range(count):
            line, column = divmod(index, columns)
            text += f"{_AROUND}<row_{line + 1}_col_{column + 1}>{rows}" + "\n" * (column == columns - 1)
        text += "\n" * (count > 0) + f"{_AROUND}<global-img>{rows}{_AROUND}"
        moves = np.full((count + 1) * (tower.side // tower.merge) ** 2, lib.STRATA_NEXT, np.int32)
        return Cut([(tower.side, tower.side)] * (count + 1), text, moves)

    def tiles(self, image: "Image") -> list[Pixels]:
        from PIL.Image import Resampling

        tile = self._tower.tile
        for size in self._sizes(image.size):
            image = image.resize(size, Resampling.LANCZOS)
        pixels = np.asarray(image)
        if image.size == (tile, tile):
            return [pixels]
        corners = [(y, x) for y in range(0, image.height, tile) for x in range(0, image.width, tile)]
        whole = np.asarray(image.resize((tile, tile), Resampling.LANCZOS))
        return [*(pixels[y : y + tile, x : x + tile] for y, x in corners), whole]


def _short_side(size: Size, long: int) -> int:
    """It rounds as transformers does, where a pixel more can mean another line of tiles."""
    ratio = size[0] / size[1]
    return int(long / ratio) if ratio >= 1 else int(long * ratio)


def layout_of(tower: Tower) -> Layout:
    return Tiled(tower) if tower.kind == TILED else Whole(tower)
