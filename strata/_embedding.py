"""A loaded model that embeds or reranks, and one request to it."""

import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Engine
from strata._errors import ClosedError
from strata._gguf import Pack
from strata._loading.open_files import OpenFiles
from strata._runtime import POLL_SECONDS, name_of, timed_out
from strata._scheduling import Stats
from strata._scheduling.encoder import Encoder, Encoding, Item
from strata._support.counters import Counters
from strata._support.shutdown import delays_exit
from strata._support.wakeup import Wakeup
from strata._text import Tokenizer
from strata._text.passages import Passage, Passages
from strata.architectures._file import ModelFile, Pooling
from strata.architectures.bert import position_table

Floats = NDArray[np.float32]


class Embedder:
    """It takes the engine over, and closes it when it is closed, collected or left over at exit."""

    def __init__(
        self, pack: Pack, files: OpenFiles, engine: Engine, context: int, tokenizer: Future[Tokenizer]
    ) -> None:
        try:
            files.check_names()
            file = ModelFile(pack, str(pack.architecture))
            self.name = name_of(pack)
            self.context = context
            self.counters = Counters()
            self.tokenizer = tokenizer.result()
            self.ranks = file.pooling is Pooling.RANK
            self.width = engine.vocabulary
            self.normalizes = bool(file.value("pooling_normalize", True))
            self._is_mean = file.pooling is Pooling.MEAN
            self._positions = position_table(file) if engine.value_width else None
            self._passages = Passages(pack.metadata, self.tokenizer, context, self.ranks)
            self._engine = engine
            self.files = files
            if self.ranks and self._positions is not None and len(self._positions) < 2:
                file.refuse("a cross-encoder needs two token types")
        except BaseException:
            engine.close()
            raise
        self.encoder = Encoder(lambda: engine, engine.max_rows)
        self._finalizer = weakref.finalize(self, self.encoder.close)

    def close(self) -> None:
        with suppress(ClosedError), delays_exit():  # if it is too late, the exit runs the finalizer
            self._finalizer()
            self.files.close()

    def check_open(self) -> None:
        self.encoder.check_open()

    def stats(self) -> Stats:
        return Stats(*self.encoder.load, self.encoder.rows_read, 0, **self._engine.counters())

    def embedding(self, texts: Sequence[str], truncate: bool, deadline: float) -> "Pooled":
        if self.ranks:
            raise ValueError(f"{self.name} is a reranker, and gives no embeddings")
        return self._request("texts", texts, self._passages.single, truncate, deadline)

    def ranking(self, query: str, documents: Sequence[str], truncate: bool, deadline: float) -> "Pooled":
        if not self.ranks:
            raise ValueError(f"{self.name} is a model for embeddings, and not a reranker")
        return self._request("documents", documents, partial(self._passages.pair, query), truncate, deadline)

    def _request(
        self,
        name: str,
        texts: Sequence[str],
        tokenize: Callable[[str, str, bool], Passage],
        truncate: bool,
        deadline: float,
    ) -> "Pooled":
        self.check_open()
        if isinstance(texts, str | bytes):
            raise TypeError(f"{name} should be a list of strings, not one {type(texts).__name__}")
        if not isinstance(truncate, bool):
            raise TypeError(f"truncate must be True or False, not {truncate!r}")
        items = []
        for index, text in enumerate(texts):
            items.append(self._item(tokenize(text, f"{name}[{index}]", truncate)))
            if time.perf_counter() > deadline:
                raise timed_out()
        return Pooled(self, items, deadline)

    def _item(self, passage: Passage) -> Item:
        ids = passage.ids
        if self._positions is None:
            return Item(np.array(ids, np.int32), 1)
        # Results come from the last rows, so [CLS] goes to the end, with its own position.
        tokens = np.array([*ids[1:], ids[0]], np.int32)
        values = partial(_positions_of, self._positions, passage.first_segment, len(ids))
        return Item(tokens, len(ids) if self._is_mean else 1, values)


def _positions_of(table: Floats, first_segment: int, length: int) -> Floats:
    return np.concatenate([table[0, 1:first_segment], table[-1, first_segment:length], table[0, :1]])


class Pooled:
    """A request that has been checked, and not yet started. Its result has a row or a score for each item."""

    def __init__(self, embedder: Embedder, items: list[Item], deadline: float) -> None:
        self.tokens = sum(len(item.tokens) for item in items)
        self._embedder = embedder
        self._deadline = deadline
        self._ended = Wakeup()
        self._rows = np.empty((len(items), embedder.width), np.float32)
        self._request = Encoding(items, partial(_take_mean, self._rows), self._ended.notify)

    def run(self) -> Floats:
        try:
            self._start()
            while not self._request.finished:
                self._ended.wait(min(POLL_SECONDS, self._seconds_left()))
        finally:
            self._embedder.encoder.cancel(self._request)
        return self._result()

    async def run_async(self) -> Floats:
        try:
            self._start()
            while not self._request.finished:
                await self._ended.wait_async(self._seconds_left())
        finally:
            self._embedder.encoder.cancel(self._request)
        return self._result()

    def _start(self) -> None:
        self._embedder.check_open()
        self._embedder.files.check_content()
        self._embedder.encoder.submit(self._request)

    def _seconds_left(self) -> float:
        left = self._deadline - time.perf_counter()
        if left < 0:
            raise timed_out()
        return left

    def _result(self) -> Floats:
        if self._request.error:
            raise self._request.error
        self._embedder.files.check_content()
        rows = self._rows
        if not self._embedder.ranks:
            return unit_rows(rows) if self._embedder.normalizes else rows
        odds = rows[:, 0] - rows[:, 1:].sum(1)  # of yes against no, if the model has a logit for each
        scores: Floats = np.exp(-np.logaddexp(np.float32(0), -odds))
        return scores


def _take_mean(means: Floats, index: int, rows: Floats) -> None:
    np.divide(np.add.reduce(rows), len(rows), out=means[index])


def unit_rows(rows: Floats) -> Floats:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    units: Floats = rows / np.maximum(lengths, np.finfo(np.float32).tiny)
    return units
