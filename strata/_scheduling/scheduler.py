"""The one thread that drives an engine. Every step takes rows from all the requests that have some."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from strata._engine import Engine, Work
from strata._errors import BusyError, ClosedError, OutOfMemoryError
from strata._native import AbortedError
from strata._scheduling.job import Job
from strata._scheduling.prefixes import Pin, PrefixCache

T = TypeVar("T")
logger = logging.getLogger("strata")

MOST_WAITING = 256
ROOM_TO_GROW = 256  # tokens; a request is admitted only if its reply can get at least this far
STREAM_PAUSE = 0.25  # seconds for which a chunk of someone's prompt may hold up running streams


@dataclass(frozen=True, slots=True)
class Stats:
    """Requests now running and queued, prompt tokens so far, and the memory that state takes now."""

    running: int
    queued: int
    prompt_tokens: int
    cached_tokens: int
    state_bytes: int


class Scheduler:
    """Its public methods may be called from any thread. It owns the engine, and closes it."""

    def __init__(self, engine: Engine, prefixes: PrefixCache) -> None:
        self._engine = engine
        self._prefixes = prefixes
        self._wake = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._errands: deque[tuple[Callable[[PrefixCache], Any], Future[Any]]] = deque()
        self._closed = False
        self._prompt_tokens = self._cached_tokens = 0
        self._prompt_rate = 0.0
        self._process = os.getpid()
        self._worker = threading.Thread(target=self._serve, name="strata", daemon=True)
        self._worker.start()

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the Model is closed")
        if os.getpid() != self._process:
            raise ClosedError("a Model does not survive os.fork: open it in the process that uses it")

    def submit(self, job: Job) -> None:
        self.check_open()
        with self._wake:
            self.check_open()
            if len(self._waiting) >= MOST_WAITING:
                raise BusyError(f"{MOST_WAITING} requests are queued already")
            self._waiting.append(job)
            self._interrupt()

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        if job.sampler:
            job.sampler.cancel()
        if not job.finished and os.getpid() == self._process:
            with self._wake:
                if job in self._running and len(job.unread):
                    self._engine.abort()
                self._interrupt()

    def resume(self) -> None:
        """A reader has taken tokens from a job that was waiting for it."""
        with self._wake:
            self._interrupt()

    def call(self, errand: Callable[[PrefixCache], T]) -> "Future[T]":
        """Run `errand` on the worker, between steps."""
        future: Future[T] = Future()
        self.check_open()
        with self._wake:
            self.check_open()
            self._errands.append((errand, future))
            self._interrupt()
        return future

    def hold(self, pin: Pin) -> None:
        self.call(lambda prefixes: prefixes.hold(pin))

    def stats(self) -> Stats:
        counts = len(self._running), len(self._waiting), self._prompt_tokens, self._cached_tokens
        return Stats(*counts, self._engine.state_bytes)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._wake:
            self._closed = True
            self._engine.abort()
            self._interrupt()
        if threading.current_thread() is not self._worker:
            self._worker.join()

    def _interrupt(self) -> None:
        self._engine.yield_now()
        self._wake.notify()

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._tidy()
                self._admit()
                if jobs := [job for job in self._running if not job.paused][: self._engine.max_outputs]:
                    self._advance(jobs)
                else:
                    self._sleep()
        except Exception:
            logger.exception("the worker failed, and the Model is closed")
        finally:
            self._shut_down()

    def _sleep(self) -> None:
        with self._wake:
            jobs = [*self._running, *self._waiting]
            if (
                not self._closed
                and not self._errands
                and all(job.paused and not self._is_over(job) for job in jobs)
            ):
                self._wake.wait()

    def _shut_down(self) -> None:
        with self._wake:
            self._closed = True
        error = ClosedError("the Model was closed during the request")
        for job in [*self._running, *self._waiting]:
            self._finish(job, None if self._is_over(job) else error)
        for _, future in self._errands:
            future.set_exception(error)
        try:
            self._prefixes.close()
        finally:
            self._engine.close()

    @staticmethod
    def _is_over(job: Job) -> bool:
        return job.cancelled or (
            job.sampler.ended if job.sampler else job.sequence is not None and not len(job.unread)
        )

    def _tidy(self) -> None:
        with self._wake:
            jobs = [*self._running, *self._waiting]
        for job in jobs:
            if self._is_over(job):
                self._finish(job)
            elif time.monotonic() > job.deadline:
                self._finish(job, TimeoutError("the request did not finish within its timeout"))
        while self._errands:
            errand, future = self._errands.popleft()
            try:
                future.set_result(errand(self._prefixes))
            except Exception as error:
                future.set_exception(error)

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        # A failed step changes nothing, so whatever a job has read is sound.
        self._release(job)
        with self._wake:
            self._running.remove(job) if job in self._running else self._waiting.remove(job)
        budget = self._engine.state_limit // 4
        while self._engine.state_bytes > budget and self._prefixes.evict(pinned_too=False, spare=4):
            pass
        job.error, job.finished_at, job.finished = error, time.monotonic(), True
        if job.sampler:
            job.sampler.cancel()
        job.changed.set()

    def _release(self, job: Job) -> None:
        if job.sequence is not None:
            self._prefixes.add([*job.snapshots, job.sequence], job.pin, reused=job.cached)
        job.sequence, job.snapshots = None, []

    def _bytes_for(self, job: Job) -> int:
        held = 0 if job.sequence is None else len(job.sequence)
        return self._engine.bytes_for(held + len(job.unread) + ROOM_TO_GROW)

    def _admit(self) -> None:
        with self._wake:
            waiting = [job for job in self._waiting if not job.paused]
        for job in waiting:
            active = [other for other in self._running if not other.paused]
            needed = sum(map(self._bytes_for, [*active, job]))
            if active and (needed > self._engine.state_limit or len(active) >= self._engine.max_outputs):
                break
            try:
                self._start(job)
            except OutOfMemoryError as error:
                self._finish(job, error)

    def _start(self, job: Job) -> None:
        found, shared = self._prefixes.find(job.unread[: len(job.unread) - job.fresh_rows])
        job.sequence = self._engine.sequence() if found is None else found
        job.unread = job.unread[len(job.sequence) :]
        # Where this prompt parted from an earlier one, the next may part too.
        marks = {*job.marks, shared} if self._engine.recurrent_bytes else ()
        job.marks = sorted(mark for mark in marks if mark > len(job.sequence))
        if job.started_at is None:
            job.started_at = time.monotonic()
            job.cached = job.read = len(job.sequence)
            self._prompt_tokens += len(job.prompt)
            self._cached_tokens += job.cached
        with self._wake:
            self._waiting.remove(job)
            self._running.append(job)
        if self._is_over(job):
            self._finish(job)

    def _advance(self, jobs: list[Job]) -> None:
        try:
            if any(len(job.unread) or job.guide for job in jobs):
                self._step(jobs)
            else:
                sequences = [job.sequence for job in jobs if job.sequence is not None]
                self._engine.decode(sequences, [job.sampler for job in jobs if job.sampler])
        except AbortedError:
            pass
        except OutOfMemoryError as error:
            self._make_room(jobs, error)
        except Exception as error:
            for job in jobs:
                if not job.finished:
                    self._finish(job, error)

    def _step(self, jobs: list[Job]) -> None:
        decoding = [job for job in jobs if not len(job.unread)]
        rows, outputs = self._engine.max_rows - len(decoding), self._engine.max_outputs - len(decoding)
        if decoding:
            rows = min(rows, max(32, int(self._prompt_rate * STREAM_PAUSE)))
        works = {
            job: Work(job.sequence, sampler=job.sampler, decode=True)
            for job in decoding
            if job.sequence is not None
        }
        for job in sorted(set(jobs) - set(decoding), key=lambda job: (len(job.unread), job.submitted_at)):
            if rows > 0 and outputs > 0:
                works[job] = work = self._next_chunk(job, rows, outputs)
                rows -= work.rows
                outputs -= 1 if work.logits is None else len(work.logits)
        for job, work in list(works.items()):
            if (
                job.guide
                and work.sampler
                and not self._try(job, lambda j=job, w=work: setattr(w, "mask", j.guide.mask()))
            ):
                del works[job]
        if not works:
            return

        started = time.monotonic()
        self._engine.step(list(works.values()))
        now = time.monotonic()
        if (total := sum(work.rows for work in works.values())) >= 32:
            self._prompt_rate = total / max(now - started, 1e-6)
        for job, work in works.items():
            if work.tokens is not None:
                job.unread = job.unread[work.rows :]
                job.snapshots += work.snapshots
                job.read = max(job.read, min(len(job.prompt), len(work.sequence)))
                if work.sampler and job.first_token_at is None:
                    job.first_token_at = now
                job.changed.set()
            if job.guide and work.sampler and not work.sampler.ended:
                self._try(job, lambda j=job, w=work: j.guide.advance(w.sampler.last))

    def _try(self, job: Job, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            self._finish(job, error)
        return not job.finished

    def _next_chunk(self, job: Job, most_rows: int, most_outputs: int) -> Work:
        assert job.sequence is not None
        left, start = len(job.unread), len(job.sequence)
        rows = -(-left // -(-left // most_rows))  # the fewest chunks, all of a size
        logits = None
        if job.logits is not None:
            quiet = max(0, left - len(job.logits))  # rows before the first whose logits are wanted
            rows = min(rows, quiet + most_outputs)
            if rows > quiet:
                logits = job.logits[len(job.logits) - left + quiet :][: rows - quiet]
        marks = [mark - start for mark in job.marks if start < mark <= start + rows]
        sampler = job.sampler if rows == left else None
        return Work(job.sequence, job.unread[:rows], sampler, logits, snapshot_rows=marks)

    def _make_room(self, jobs: list[Job], error: OutOfMemoryError) -> None:
        """Give up the cheapest thing that frees memory. The step is then tried again."""
        if self._prefixes.evict(pinned_too=True):
            return
        if any(job.marks or job.snapshots for job in self._running):
            for job in self._running:
                job.marks, job.snapshots = [], []
        elif len(self._running) > 1:
            job = max(self._running, key=lambda job: (job.paused, job.submitted_at))
            assert job.sequence is not None
            rest = job.unread if len(job.unread) or not job.sampler else [job.sampler.last]
            job.unread = np.concatenate([job.sequence.tokens(), rest], dtype=np.int32)
            job.sequence = None
            with self._wake:
                self._running.remove(job)
                self._waiting.appendleft(job)
        else:
            self._finish(jobs[0], error)
