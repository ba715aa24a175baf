"""The caller's end of a job that generates: waiting for its progress and its tokens."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from strata._binding.native import lib
from strata._binding.sampler import Sampler, Token
from strata._events import Progress
from strata._runtime import Runtime
from strata._scheduling import Job

# The engine decodes without calling Python, so an async reader must come and look. Its pause between looks,
# in seconds, follows the model's pace: often enough that the engine never waits, and too short for an eye.
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.025


class Output(NamedTuple):
    tokens: Sequence[Token]
    ended: bool


class Generation:
    """One reader at a time, on any thread."""

    def __init__(self, runtime: Runtime, job: Job, sampler: Sampler) -> None:
        self.job = job
        self._runtime = runtime
        self._sampler = sampler
        self._reported = 0
        self._pause = _SHORTEST_PAUSE

    def cancel(self) -> None:
        """From any thread."""
        self._runtime.scheduler.cancel(self.job)
        self.job.changed.notify()

    @property
    def _is_in_prompt(self) -> bool:
        return self._reported < len(self.job.prompt) and not self.job.cancelled

    def read(self, seconds: float) -> Progress | Output | None:
        """What has happened since the last call, after waiting up to `seconds` for something."""
        job = self.job
        self._runtime.scheduler.check_alive()
        if self._is_in_prompt:
            if job.read == self._reported:
                self._runtime.wait(job, seconds)
            if (read := job.read) > self._reported:
                self._reported = read
                return Progress("prompt", read, len(job.prompt))
            if not job.finished:
                return None

        tokens, ended = self._sampler.read(max(0, min(seconds, job.deadline - time.perf_counter())))
        if failure := self._sampler.failure:
            raise failure
        if job.error or not self._sampler.ended:
            self._runtime.wait(job, 0)
        if len(tokens) >= lib.STRATA_RUN_AHEAD:  # the engine has paused for us
            self._runtime.scheduler.wake()
        return Output(tokens, ended) if tokens or ended else None

    async def read_async(self, until: float) -> Progress | Output | None:
        """None if there is still nothing when `time.perf_counter` has passed `until`."""
        while (news := self.read(0)) is None and time.perf_counter() < until:
            if self._is_in_prompt:
                await self._runtime.wait_async(self.job)
            else:
                await self._runtime.wait_async(self.job, self._pause)
                self._pause = min(1.25 * self._pause, _LONGEST_PAUSE)
        if isinstance(news, Output) and len(news.tokens) >= lib.STRATA_RUN_AHEAD // 4:
            self._pause = max(self._pause / 2, _SHORTEST_PAUSE)
        return news
