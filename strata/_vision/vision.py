"""A Model's tower at work: pictures to ids in a prompt, and on demand to the rows behind those ids.

A picture's ids are negative, and drawn from a hash of its file and of the tower. So whatever compares
prompts, as the prefix cache does, tells pictures apart without knowing of them.
"""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Engine, Tokens
from strata._errors import TemplateError
from strata._loading.open_files import OpenFiles
from strata._loading.towers import Joined
from strata._scheduling.encoder import Encoder, Encoding, Item
from strata._scheduling.sights import Sight
from strata._text import Tokenizer
from strata._text.pictures import bytes_of, mark
from strata._vision.decoding import decode, upright_size
from strata._vision.layouts import Cut, Layout, Pixels, layout_of
from strata._vision.patches import Floats, Patches

_KEPT_BYTES = 128 << 20  # of encoded rows, for prompts that hold a picture again after other text
_KEPT_SIZES = 4096  # of pictures that have been decoded, so that a long history costs no decoding
_SIGN_BIT = np.int32(-(1 << 31))
_MOVE_BITS = np.int32(3)
_NAMING_IDS = 4  # a picture's first so many tell it from any other
_FIRST_LENT = 10**9  # the number of its mark, which no chat's own pictures reach


class Picture:
    def __init__(self, url: str, digest: bytes, size: tuple[int, int], layout: Layout) -> None:
        self.digest = digest
        self.size = size
        self.cut: Cut = layout.cut(size)
        self._url = url
        self._layout = layout
        self._tiles: list[Pixels] = []

    @cached_property
    def ids(self) -> Tokens:
        words = np.frombuffer(hashlib.shake_128(self.digest).digest(4 * len(self.cut.moves)), np.int32)
        return (words | _SIGN_BIT) & ~_MOVE_BITS | self.cut.moves

    def tiles(self) -> list[Pixels]:
        tiles = self._tiles = self._tiles or self._layout.tiles(decode(bytes_of(self._url)))
        return tiles

    def drop_tiles(self) -> None:
        self._tiles = []


class Vision:
    """Any thread may call it. `wake` is called when a picture's rows are there."""

    def __init__(
        self, joined: Joined, options: dict[str, Any], tokenizer: Tokenizer, wake: Callable[[], None]
    ) -> None:
        """`options` are those of the tower's `Engine`."""
        tower = joined.tower
        self.placeholder = joined.placeholder
        self.markers = tower.projector.markers
        self.files = OpenFiles(tower.pack)
        self._tower = tower
        self._tokenizer = tokenizer
        self._wake = wake
        self._layout = layout_of(tower)
        self._patches = Patches(tower)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        self._encoded: OrderedDict[bytes, Floats] = OrderedDict()
        self.lent: dict[int, Picture] = {}  # by their marks' numbers; replaced, never changed
        self._numbers = itertools.count(_FIRST_LENT)
        # A CPU gains nothing from several tiles in a step, whose buffers would outgrow its cache.
        self._encoder = Encoder(
            partial(self._open, options), options["max_rows"] if options["devices"] else 0
        )

    def _open(self, options: dict[str, Any]) -> Engine:
        self.files.check_names()
        return Engine(self._tower.program, **options)

    def close(self) -> None:
        self._encoder.close()
        self.files.close()

    def clear(self) -> None:
        with self._lock:
            self._encoded.clear()

    def picture(self, url: str) -> Picture:
        """It reads no more than the file's header."""
        digest = hashlib.sha256(self.files.fingerprint.encode() + url.partition(",")[2].encode()).digest()
        return Picture(url, digest, self._sizes.get(digest) or upright_size(bytes_of(url)), self._layout)

    @contextmanager
    def lending(self, urls: Sequence[str]) -> Iterator[list[str]]:
        """Marks that stand for these pictures in any message's text, for callers who handle only text."""
        pictures = {next(self._numbers): self.picture(url) for url in urls}
        try:
            with self._lock:
                self.lent = self.lent | pictures
            yield list(map(mark, pictures))
        finally:
            with self._lock:
                self.lent = {number: each for number, each in self.lent.items() if number not in pictures}

    def expand(self, prompt: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Each of the template's placeholders becomes its picture's ids, and the markers among them."""
        if (count := prompt.count(self.placeholder)) != len(pictures):
            raise TemplateError(f"the chat template wrote {count} pictures for the {len(pictures)} given")
        framed = (self.framed(picture) for picture in pictures)
        return self._replaced(prompt, framed)

    def framed(self, picture: Picture) -> list[int]:
        frame = self._tokenizer.encode_prompt(picture.cut.text, follows=True)
        return self._replaced(frame, (ids.tolist() for ids in np.split(picture.ids, len(picture.cut.tiles))))

    def _replaced(self, ids: list[int], replacements: Iterable[list[int]]) -> list[int]:
        replaced: list[int] = []
        start = 0
        for replacement in replacements:
            end = ids.index(self.placeholder, start)
            replaced += ids[start:end] + replacement
            start = end + 1
        return replaced + ids[start:]

    def sights(self, prompt: Tokens, pictures: Iterable[Picture]) -> list[Sight]:
        """For those of `pictures` that are in the prompt. A new one is decoded now, in case it is damaged."""
        known = {picture.ids[:_NAMING_IDS].tobytes(): picture for picture in pictures}
        positions = np.flatnonzero(prompt < 0)
        sights: list[Sight] = []
        while len(positions):
            picture = known[prompt[positions[:_NAMING_IDS]].tobytes()]
            if picture.digest not in self._sizes:
                picture.tiles()
                self._note_size(picture)
            sights.append(_Sight(positions[: len(picture.ids)], picture, self))
            positions = positions[len(picture.ids) :]
        return sights

    def _note_size(self, picture: Picture) -> None:
        with self._lock:
            self._sizes[picture.digest] = picture.size
            if len(self._sizes) > _KEPT_SIZES:
                self._sizes.popitem(last=False)

    def recall(self, picture: Picture) -> Floats | None:
        with self._lock:
            if picture.digest in self._encoded:
                self._encoded.move_to_end(picture.digest)
            return self._encoded.get(picture.digest)

    def keep(self, picture: Picture, rows: Floats) -> None:
        with self._lock:
            self._encoded[picture.digest] = rows
            while sum(each.nbytes for each in self._encoded.values()) > _KEPT_BYTES:
                self._encoded.popitem(last=False)

    def encode(self, picture: Picture) -> tuple[Encoding, Floats]:
        """Starts the tower, which fills the rows."""
        tiles = picture.cut.tiles
        rows = np.empty((len(picture.ids), self._tower.width), np.float32)
        by_tile = np.split(rows, len(tiles))

        def values(index: int) -> Floats:
            return self._patches.values(picture.tiles()[index])

        items = [
            Item(np.zeros(columns * lines, np.int32), len(by_tile[index]), partial(values, index))
            for index, (columns, lines) in enumerate(tiles)
        ]
        request = Encoding(items, lambda index, found: np.copyto(by_tile[index], found), self._wake)
        self._encoder.submit(request)
        return request, rows

    def cancel(self, request: Encoding) -> None:
        self._encoder.cancel(request)


class _Sight(Sight):
    def __init__(self, positions: NDArray[np.intp], picture: Picture, vision: Vision) -> None:
        super().__init__(positions)
        self._picture = picture
        self._vision = vision
        self._request: Encoding | None = None
        self._rows: Floats | None = None

    def poll(self) -> Floats | None:
        if self._rows is None:
            self._rows = self._vision.recall(self._picture)
        if self._rows is None:
            self._request, self._rows = self._vision.encode(self._picture)
        if request := self._request:
            if not request.finished:
                return None
            if request.error:
                raise request.error
            self._vision.files.check_content()
            self._vision.keep(self._picture, self._rows)
            self._request = None
        return self._rows

    def release(self) -> None:
        if self._request:
            self._vision.cancel(self._request)
        self._request = None
        self._rows = None
        self._picture.drop_tiles()
