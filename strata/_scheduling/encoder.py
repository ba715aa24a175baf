"""The worker of a program that keeps nothing between requests: a model that embeds, or a vision tower."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Engine, Tokens, Work
from strata._binding.native import AbortedError
from strata._errors import ClosedError
from strata._scheduling.scheduler import CLOSE_SECONDS
from strata._support.wakeup import Wakeup


class Item(NamedTuple):
    """One text or one tile. Only when its step comes are its values made, since they are large."""

    tokens: Tokens
    outputs: int
    values: Callable[[], NDArray[np.float32]] | None = None


@dataclass(eq=False)
class Encoding:
    """One request. The worker calls `take` with each item's number and results, and `notify` at the end."""

    items: Sequence[Item]
    take: Callable[[int, NDArray[np.float32]], None]
    notify: Callable[[], None]
    error: BaseException | None = None
    finished: bool = False
    cancelled: bool = False

    # These are the worker's own.
    done: int = 0  # items
    rows_left: int = field(init=False)
    suspect: bool = False  # it was part of a step that failed, and goes on alone

    def __post_init__(self) -> None:
        self.rows_left = sum(len(item.tokens) for item in self.items)


class Encoder:
    """Packs the items of all requests into steps, the shortest request first. Any thread may call it."""

    def __init__(self, open_engine: Callable[[], Engine], step_rows: int) -> None:
        """`open_engine` is called on the worker, for the first step. A longer item has a step to itself."""
        self._open_engine = open_engine
        self._step_rows = step_rows
        self._engine: Engine | None = None
        self._requests: list[Encoding] = []
        self._in_step: list[Encoding] = []
        self._wakeup = Wakeup()
        self._door = threading.Lock()  # keeps new work from arriving after the worker's last look
        self._closed = False
        self._process = os.getpid()
        self._worker = threading.Thread(target=self._serve, name="strata-encoder", daemon=True)
        self._worker.start()
        self.rows_read = 0

    @property
    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many wait."""
        running = len(self._in_step)
        return running, max(0, len(self._requests) - running)

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise ClosedError("a Model does not survive os.fork: open it in the process that uses it")
        if self._closed:
            raise ClosedError("the Model is closed")

    def submit(self, request: Encoding) -> None:
        self.check_open()  # after os.fork the lock may be held for good
        with self._door:
            self.check_open()
            self._requests.append(request)
        self._wakeup.notify()

    def cancel(self, request: Encoding) -> None:
        request.cancelled = True
        if self._engine and not request.finished and self._in_step == [request]:
            self._engine.abort()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._closed = True
        if self._engine:
            self._engine.abort()
        self._wakeup.notify()
        if threading.current_thread() is not self._worker:
            self._worker.join(CLOSE_SECONDS)

    def _serve(self) -> None:
        try:
            while not self._closed:
                for request in self._requests.copy():
                    if request.cancelled or request.done == len(request.items):
                        self._finish(request)
                if self._requests:
                    self._advance()
                else:
                    self._wakeup.wait(math.inf)
        finally:
            with self._door:
                self._closed = True
            for request in self._requests.copy():
                self._finish(request, ClosedError("the Model was closed during the request"))
            if self._engine:
                self._engine.close()

    def _finish(self, request: Encoding, error: BaseException | None = None) -> None:
        self._requests.remove(request)
        request.error = error
        request.finished = True
        request.notify()

    def _advance(self) -> None:
        waiting = sorted(self._requests.copy(), key=lambda request: request.rows_left)
        self._in_step = waiting = [request for request in waiting if request.suspect][:1] or waiting
        try:
            self._engine = self._engine or self._open_engine()
            chosen = self._pack(self._engine, waiting)
            self._in_step = list(dict.fromkeys(request for request, _ in chosen))
            results = self._run(self._engine, [item for _, item in chosen])
            for (request, item), result in zip(chosen, results, strict=True):
                request.take(request.done, result)
                request.done += 1
                request.rows_left -= len(item.tokens)
                self.rows_read += len(item.tokens)
        except AbortedError:
            pass
        except Exception as error:
            for request in self._in_step:
                request.suspect = True
            if len(self._in_step) == 1:
                self._finish(self._in_step[0], error)
        self._in_step = []

    def _pack(self, engine: Engine, requests: list[Encoding]) -> list[tuple[Encoding, Item]]:
        chosen: list[tuple[Encoding, Item]] = []
        rows = outputs = state = 0
        for request in requests:
            for index in range(request.done, len(request.items)):
                item = request.items[index]
                rows += len(item.tokens)
                outputs += item.outputs
                state += engine.bytes_for(len(item.tokens))
                if chosen and (
                    rows > self._step_rows or outputs > engine.max_outputs or state > engine.state_limit
                ):
                    return chosen
                chosen.append((request, item))
        return chosen

    def _run(self, engine: Engine, items: list[Item]) -> list[NDArray[np.float32]]:
        works = []
        results = []
        for item in items:
            sequence = engine.sequence()
            tokens = item.tokens
            while len(tokens) > engine.max_rows:  # only a causal model takes a text this long
                engine.step([Work(sequence, tokens[: engine.max_rows])])
                tokens = tokens[engine.max_rows :]
            results.append(np.empty((item.outputs, engine.vocabulary), np.float32))
            works.append(
                Work(sequence, tokens, logits=results[-1], values=item.values() if item.values else None)
            )
        engine.step(works)
        return results
