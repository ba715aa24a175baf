"""The one thread that drives an engine, and how other threads hand it work."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from strata._binding.engine import Engine
from strata._errors import BusyError, ClosedError
from strata._scheduling.admission import Admission
from strata._scheduling.job import Job
from strata._scheduling.prefixes import PrefixCache
from strata._scheduling.stats import Stats
from strata._scheduling.stepping import Stepper
from strata._support.wakeup import Wakeup

T = TypeVar("T")
logger = logging.getLogger("strata")

Task = tuple[Callable[[PrefixCache], Any], Future[Any]]

CLOSE_SECONDS = 10  # for a step to end once it is aborted; after that the worker counts as stalled


class Scheduler:
    """Its public methods may be called from any thread. It owns the engine, and closes it."""

    def __init__(
        self, engine: Engine, prefixes: PrefixCache, before_closing: Callable[[Engine], None] | None = None
    ) -> None:
        self._engine = engine
        self._before_closing = before_closing
        self._prefixes = prefixes
        self._jobs = Admission(engine, prefixes)
        self._stepper = Stepper(engine, self._jobs)
        self._wakeup = Wakeup()
        self._door = threading.Lock()  # keeps new work from arriving after the worker's last look
        self._arrivals: list[Job] = []
        self._tasks: list[Task] = []
        self._closed = self._leaving = self._stalled = False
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
        self._enqueue(self._arrivals, job)

    def call(self, task: Callable[[PrefixCache], T]) -> Future[T]:
        """Run `task` on the worker, between steps, once the jobs that have ended are in the cache."""
        future: Future[T] = Future()
        self._enqueue(self._tasks, (task, future))
        return future

    def _enqueue(self, queue: list[T], item: T) -> None:
        self.check_open()  # after os.fork the lock may be held for good
        if threading.current_thread() is self._worker:
            raise BusyError("a drafter or backend cannot call its own Model, which is waiting for it")
        with self._door:
            self.check_open()
            queue.append(item)
        self.wake()

    def cancel(self, job: Job) -> None:
        if os.getpid() != self._process:
            return
        job.cancelled = True
        if job.sampler:
            job.sampler.cancel()
        if not job.finished:
            if job in self._jobs.running and len(job.unread):
                self._engine.abort()
            self.wake()

    def wake(self) -> None:
        """Make the worker look at its jobs again, as when a reader has taken tokens from a paused one."""
        self._engine.yield_now()
        self._wakeup.notify()

    def running(self) -> list[Job]:
        return self._jobs.running.copy()

    def stats(self) -> Stats:
        self.check_alive()
        jobs = self._jobs
        queued = len(jobs.waiting) + len(self._arrivals)
        return Stats(
            len(jobs.running), queued, jobs.prompt_tokens, jobs.cached_tokens, **self._engine.counters()
        )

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
                if not self._stepper.advance():
                    self._sleep()
        except Exception:
            logger.exception("the worker failed, and the Model is closed")
        finally:
            self._shut_down()

    def _take_in(self) -> None:
        # Counted first, so that whatever follows the end of a job finds that job's state in the cache.
        arrivals = len(self._arrivals)
        tasks = len(self._tasks)
        self._jobs.waiting += self._arrivals[:arrivals]
        del self._arrivals[:arrivals]
        self._jobs.retire()
        for _ in range(tasks):
            task, future = self._tasks.pop(0)
            try:
                future.set_result(task(self._prefixes))
            except Exception as error:
                future.set_exception(error)
        self._jobs.admit()

    def _sleep(self) -> None:
        deadlines = (job.deadline for job in self._jobs.running + self._jobs.waiting)
        self._wakeup.wait(min(deadlines, default=float("inf")) - time.perf_counter())

    def _shut_down(self) -> None:
        with self._door:
            self._closed = self._leaving = True
        cause = "the Model was closed during the request"
        try:
            for _, future in self._tasks:
                future.set_exception(ClosedError(cause))
            self._jobs.waiting += self._arrivals
            self._arrivals.clear()
            for job in self._jobs.running + self._jobs.waiting:
                self._jobs.finish(job, None if job.is_over else ClosedError(cause))
            self._prefixes.close()
            if self._before_closing:
                self._before_closing(self._engine)
        finally:
            self._engine.close()
