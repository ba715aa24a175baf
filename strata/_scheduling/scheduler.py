"""The one thread that drives an engine. Every step takes rows from all the requests that have some."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from strata._binding.engine import Engine, Sequence, Tokens, Work
from strata._binding.native import AbortedError
from strata._errors import BackendError, BusyError, ClosedError, OutOfMemoryError
from strata._scheduling.job import Job
from strata._scheduling.prefixes import PrefixCache, shared_length
from strata._scheduling.stats import Stats
from strata._support.wakeup import Wakeup

T = TypeVar("T")
logger = logging.getLogger("strata")

Task = tuple[Callable[[PrefixCache], Any], Future[Any]]

MOST_WAITING = 256
ROOM_TO_GROW = 256  # tokens; a request is admitted only if its reply can get at least this far
WORTH_SHARING = 64  # tokens; for fewer, a request does not wait for another to read them
STREAM_PAUSE = 0.25  # seconds for which a chunk of someone's prompt may hold up running streams
CLOSE_SECONDS = 10  # for a step to end once it is aborted; after that the worker counts as stalled


class Scheduler:
    """Its public methods may be called from any thread. It owns the engine, and closes it."""

    def __init__(
        self, engine: Engine, prefixes: PrefixCache, before_closing: Callable[[Engine], None] | None = None
    ) -> None:
        self._engine = engine
        self._before_closing = before_closing
        self._prefixes = prefixes
        self._wakeup = Wakeup()
        self._door = threading.Lock()  # keeps new work from arriving after the worker's last look
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._tasks: list[Task] = []
        self._closed = self._leaving = self._stalled = False
        self._crowded = False  # a job was put back for want of memory, and none has finished since
        self._prompt_tokens = self._cached_tokens = 0
        self._prompt_rate = 0.0
        self._process = os.getpid()
        self._worker = threading.Thread(target=self._serve, name="strata", daemon=True)
        self._worker.start()

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the Model is closed")
        self.check_alive()

    def check_alive(self) -> None:
        """Raises if work that was handed over will never be answered."""
        if os.getpid() != self._process:
            raise ClosedError("a Model does not survive os.fork: open it in the process that uses it")
        if self._stalled:
            raise ClosedError("the Model was closed during the request")

    def submit(self, job: Job) -> None:
        self._enqueue(self._waiting, job, MOST_WAITING)

    def call(self, task: Callable[[PrefixCache], T]) -> Future[T]:
        """Run `task` on the worker, between steps, once the jobs that have ended are in the cache."""
        future: Future[T] = Future()
        self._enqueue(self._tasks, (task, future))
        return future

    def _enqueue(self, queue: list[T], item: T, limit: float = float("inf")) -> None:
        self.check_open()  # after os.fork the lock may be held for good
        if threading.current_thread() is self._worker:
            raise BusyError("a drafter or backend cannot call its own Model, which is waiting for it")
        with self._door:
            self.check_open()
            if len(queue) >= limit:
                raise BusyError(f"{limit} requests are queued already")
            queue.append(item)
        self.wake()

    def cancel(self, job: Job) -> None:
        if os.getpid() != self._process:
            return
        job.cancelled = True
        if job.sampler:
            job.sampler.cancel()
        if not job.finished:
            if job in self._running and len(job.unread):
                self._engine.abort()
            self.wake()

    def wake(self) -> None:
        """Make the worker look at its jobs again, as when a reader has taken tokens from a paused one."""
        self._engine.yield_now()
        self._wakeup.notify()

    def wants_logits(self, tokens: Tokens) -> bool:
        """Whether a running request uses the logits after `tokens`. Others are computed only as a check."""
        return any(
            shared_length(job.prompt, tokens) == len(tokens) > len(job.prompt) - job.outputs
            for job in self._running.copy()
        )

    def stats(self) -> Stats:
        self.check_alive()
        counts = len(self._running), len(self._waiting), self._prompt_tokens, self._cached_tokens
        return Stats(*counts, **self._engine.counters())

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._closed = True
        self._engine.abort()
        self.wake()
        if threading.current_thread() is self._worker:
            return
        self._worker.join(CLOSE_SECONDS)
        if self._leaving:  # it is writing prefixes to disk
            self._worker.join()
        else:
            self._stalled = True
            logger.warning("a backend or a drafter does not return; the Model's memory is freed when it does")

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._take_in()
                if jobs := [job for job in self._running if not job.paused][: self._engine.max_outputs]:
                    self._advance(jobs)
                else:
                    self._sleep()
        except Exception:
            logger.exception("the worker failed, and the Model is closed")
        finally:
            self._shut_down()

    def _sleep(self) -> None:
        deadline = min((job.deadline for job in self._running + self._waiting), default=float("inf"))
        self._wakeup.wait(deadline - time.monotonic())

    def _shut_down(self) -> None:
        with self._door:
            self._closed = self._leaving = True
        cause = "the Model was closed during the request"
        try:
            for _, future in self._tasks:
                future.set_exception(ClosedError(cause))
            for job in self._running + self._waiting:
                self._finish(job, None if self._is_over(job) else ClosedError(cause))
            self._prefixes.close()
            if self._before_closing:
                self._before_closing(self._engine)
        finally:
            self._engine.close()

    @staticmethod
    def _is_over(job: Job) -> bool:
        return job.cancelled or (
            job.sampler.ended if job.sampler else job.sequence is not None and not len(job.unread)
        )

    def _take_in(self) -> None:
        # Noted first, so that whatever follows the end of a job finds that job's state in the cache.
        arrived, tasks = self._waiting.copy(), len(self._tasks)
        for job in self._running + arrived:
            if self._is_over(job):
                self._finish(job)
            elif time.monotonic() > job.deadline:
                self._finish(job, TimeoutError("the request did not finish within its timeout"))
        for _ in range(tasks):
            task, future = self._tasks.pop(0)
            try:
                future.set_result(task(self._prefixes))
            except Exception as error:
                future.set_exception(error)
        self._admit([job for job in arrived if not job.finished and not job.paused])

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        if job in self._running:
            self._running.remove(job)
            self._crowded = False
        else:
            self._waiting.remove(job)
        job.error, job.finished_at, job.finished = error, time.monotonic(), True
        if job.sampler:
            job.sampler.cancel()
        job.changed.notify()
        with suppress(MemoryError):  # the cache can do without
            if isinstance(error, BackendError):  # the cause, such as a NaN, may lie in the state
                self._prefixes.distrust(job.prompt[: job.cached])
            elif job.sequence is not None:  # a refused step changes nothing, so whatever was read is sound
                self._prefixes.add([*job.snapshots, job.sequence], job.pin, reused=job.cached)
        job.sequence, job.snapshots, job.pin, job.leader = None, [], None, None
        budget = self._engine.state_limit // 4
        with suppress(MemoryError):
            while self._engine.state_bytes > budget and self._prefixes.evict(pinned_too=False, spare=4):
                pass

    @contextmanager
    def _failing(self, *jobs: Job) -> Iterator[None]:
        """An error ends these jobs, and no others."""
        try:
            yield
        except Exception as error:
            for job in jobs:
                if not job.finished:
                    self._finish(job, error)

    def _bytes_for(self, jobs: list[Job]) -> int:
        """Pages that a job has from its leader count once."""
        return sum(
            self._engine.bytes_for(
                job.held + len(job.unread) + ROOM_TO_GROW - job.shared * (job.leader in jobs)
            )
            for job in jobs
        )

    def _admit(self, waiting: list[Job]) -> None:
        for job in waiting:
            if not job.behind_leader:
                self._choose_leader(job)
            if job.behind_leader:
                continue
            active = [other for other in self._running if not other.paused]
            fits = self._bytes_for([*active, job]) <= self._engine.state_limit
            if active and (self._crowded or not fits or len(active) >= self._engine.max_outputs):
                break
            with self._failing(job):
                self._start(job)

    def _live_state(self) -> list[Sequence]:
        return [each for job in self._running for each in (*job.snapshots, job.sequence) if each is not None]

    def _choose_leader(self, job: Job) -> None:
        """The running job that begins most like this one. Of equals the newest, which will last longest."""
        prompt = job.reusable
        job.leader, job.shared, job.follows = None, 0, False
        for other in self._running:
            if (shared := shared_length(other.prompt, prompt)) >= max(job.shared, WORTH_SHARING):
                job.leader, job.shared = other, shared
        if (leader := job.leader) is None:
            return
        held = self._prefixes.held(prompt, self._live_state())
        if leader.held >= job.shared or job.shared - held < WORTH_SHARING:
            job.shared = min(job.shared, held)
            return
        job.follows = True
        earliest = max(leader.held, job.shared - WORTH_SHARING)  # a snapshot is large, so a near one will do
        if self._engine.recurrent_bytes and not any(earliest < mark <= job.shared for mark in leader.marks):
            leader.marks = sorted([*leader.marks, job.shared])

    def _start(self, job: Job) -> None:
        found, shared = self._prefixes.find(job.reusable, self._live_state() if job.leader else ())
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
        self._running.append(job)
        self._waiting.remove(job)
        if self._is_over(job):
            self._finish(job)

    def _advance(self, jobs: list[Job]) -> None:
        with self._failing(*jobs), suppress(AbortedError):
            try:
                if any(len(job.unread) for job in jobs):
                    self._step(self._plan(jobs))
                else:
                    sequences = [job.sequence for job in jobs if job.sequence is not None]
                    self._engine.decode(sequences, [job.sampler for job in jobs if job.sampler])
                return
            except OutOfMemoryError as error:
                shortage = error.with_traceback(None)  # its frames would keep sequences from being freed
            self._make_room(jobs, shortage)

    def _plan(self, jobs: list[Job]) -> dict[Job, Work]:
        """A row for each job that is decoding, and what is left for prompts, the shortest first."""
        works = {
            job: Work(job.sequence, sampler=job.sampler, decode=True)
            for job in jobs
            if job.sequence is not None and not len(job.unread)
        }
        rows, outputs = self._engine.max_rows - len(works), self._engine.max_outputs - len(works)
        if works:
            rows = min(rows, max(32, int(self._prompt_rate * STREAM_PAUSE)))
        left = {job: len(job.unread) for job in jobs}
        for job in self._waiting.copy():  # a short prompt must not wait at the pace of a long leader
            if job.leader in left and job.behind_leader:
                left[job.leader] = min(left[job.leader], len(job.unread) - job.leader.held)
        for job in sorted(jobs, key=left.__getitem__):
            if len(job.unread) and rows > 0 and outputs > 0:
                works[job] = work = self._next_chunk(job, rows, outputs)
                rows -= work.rows
                outputs -= 1 if work.logits is None else len(work.logits)
        return works

    def _step(self, works: dict[Job, Work]) -> None:
        started = time.monotonic()
        self._engine.step(list(works.values()))
        now = time.monotonic()
        if (total := sum(work.rows for work in works.values())) >= 32:
            self._prompt_rate = total / max(now - started, 1e-6)
        for job, work in works.items():
            if work.tokens is not None:
                job.unread = job.unread[work.rows :]
                job.snapshots += work.snapshots
                if work.sampler and job.first_token_at is None:
                    job.first_token_at = now  # before `read`, which lets the reader go on to the tokens
                job.read = max(job.read, min(len(job.prompt), len(work.sequence)))
                job.changed.notify()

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
        if logits is None and sampler is None:  # the engine finds a NaN by the logits that it reaches
            logits = np.empty((1, self._engine.vocabulary), np.float32)
        return Work(
            job.sequence,
            job.unread[:rows],
            sampler,
            logits,
            snapshot_rows=marks,
            upcoming=job.unread[rows : 2 * rows],
        )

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
            self._crowded |= not job.paused  # or it could be let straight back in, to fail the same way
            self._waiting.insert(0, job)
            self._running.remove(job)
        else:
            self._finish(jobs[0], error)
