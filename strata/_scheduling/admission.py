"""Which jobs run: letting them in, sharing what they read, ending them, and taking memory back."""

import time
from contextlib import suppress

import numpy as np

from strata._binding.engine import Engine, Sequence
from strata._errors import BackendError, OutOfMemoryError
from strata._scheduling.entries import shared_length
from strata._scheduling.job import Job
from strata._scheduling.prefixes import PrefixCache

ROOM_TO_GROW = 256  # tokens; a request is admitted only if its reply can get at least this far
WORTH_SHARING = 64  # tokens; for fewer, a request does not wait for another to read them
SHORTEST_STEP = 256  # rows; the engine takes the same buffers for fewer
CACHE_SHARE = 0.25  # of the memory for state; on a GPU, what the cache holds is lost to the experts
ALWAYS_CACHED = 4  # entries, whatever their size: a conversation's snapshots and its last reply


class Admission:
    """The jobs of one engine. Only the worker changes them; other threads may copy the lists."""

    def __init__(self, engine: Engine, prefixes: PrefixCache) -> None:
        self._engine = engine
        self._prefixes = prefixes
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._crowded = False  # a job was put back for want of memory, and none has finished since

    def retire(self) -> None:
        """Finish the jobs that are over, or past their deadlines."""
        now = time.perf_counter()
        for job in self.running + [job for job in self.waiting if job.cancelled or now > job.deadline]:
            if job.is_over:
                self.finish(job)
            elif now > job.deadline:
                self.finish(job, TimeoutError("the request did not finish within its timeout"))

    def finish(self, job: Job, error: BaseException | None = None) -> None:
        if job in self.running:
            self.running.remove(job)
            self._crowded = False
        else:
            self.waiting.remove(job)
        job.error = error
        job.finished_at = time.perf_counter()
        job.finished = True
        if job.sampler:
            job.sampler.cancel()
        job.changed.notify()
        with suppress(MemoryError):  # the cache can do without
            if isinstance(error, BackendError):  # the cause, such as a NaN, may lie in the state
                self._prefixes.distrust(job.prompt[: job.cached])
            else:  # a refused step changes nothing, so whatever was read is sound
                self._prefixes.add(self._reusable_state(job), job.pin, reused=job.cached)
        job.release()
        budget = CACHE_SHARE * self._engine.state_limit
        with suppress(MemoryError):
            while self._engine.state_bytes > budget:
                if not self._prefixes.evict(pinned_too=False, spare=ALWAYS_CACHED):
                    break

    def admit(self) -> None:
        """Start waiting jobs in their order, for as long as their state will fit."""
        for job in self.waiting.copy():
            if job.paused:
                continue
            if not job.behind_leader:
                self._choose_leader(job)
            if job.behind_leader:
                continue
            active = [other for other in self.running if not other.paused]
            fits = self._bytes_for([*active, job]) <= self._engine.state_limit
            if active and (self._crowded or not fits or len(active) >= self._engine.max_outputs):
                break
            try:
                self._start(job)
            except Exception as error:
                self.finish(job, error)

    def make_room(self, job: Job, rows: int, error: OutOfMemoryError) -> None:
        """Give up the cheapest thing that frees memory for `job`'s rows. If there is none, it fails."""
        if self._prefixes.evict(pinned_too=True):
            return
        if any(each.marks or each.snapshots for each in self.running):
            for each in self.running:
                each.marks = []
                each.snapshots = []
        elif len(self.running) > 1:
            self._put_back(max(self.running, key=lambda each: (each.paused, each.submitted_at)))
        elif rows > SHORTEST_STEP:  # as when another program has taken some of the GPU's memory
            job.most_rows = rows // 2
        else:
            self.finish(job, error)

    def _put_back(self, job: Job) -> None:
        assert job.sequence is not None
        rest = job.unread if len(job.unread) or not job.sampler else [job.sampler.last]
        job.unread = np.concatenate([job.sequence.tokens(), rest], dtype=np.int32)
        job.sequence = None
        self._crowded |= not job.paused  # or it could be let straight back in, to fail the same way
        self.waiting.insert(0, job)
        self.running.remove(job)

    def _bytes_for(self, jobs: list[Job]) -> int:
        """Pages that a job has from its leader count once."""
        return sum(
            self._engine.bytes_for(
                job.held + len(job.unread) + ROOM_TO_GROW - job.shared * (job.leader in jobs)
            )
            for job in jobs
        )

    def _reusable_state(self, job: Job) -> list[Sequence]:
        """Decode rows round otherwise than prompt rows, so a repeatable engine reuses only the latter."""
        if job.sequence is None:
            return []
        if not self._engine.repeatable or job.held <= len(job.prompt):
            return [*job.snapshots, job.sequence]
        if self._engine.recurrent_bytes:
            return job.snapshots
        prompt_only = job.sequence.fork()
        prompt_only.keep(len(job.prompt))
        return [prompt_only]

    def _live_state(self) -> list[Sequence]:
        return [each for job in self.running for each in self._reusable_state(job)]

    def _choose_leader(self, job: Job) -> None:
        """The running job that begins most like this one. Of equals the newest, which will last longest."""
        prompt = job.reusable(self._engine.repeatable)
        job.leader = None
        job.shared = 0
        job.follows = False
        for other in self.running:
            if (shared := shared_length(other.prompt, prompt)) >= max(job.shared, WORTH_SHARING):
                job.leader = other
                job.shared = shared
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
        prompt = job.reusable(self._engine.repeatable)
        found, shared = self._prefixes.find(prompt, self._live_state() if job.leader else ())
        job.sequence = self._engine.sequence() if found is None else found
        job.unread = job.unread[job.held :]
        marks = set()
        if self._engine.recurrent_bytes:
            marks = {*job.marks, shared}  # where this prompt parted from an earlier one, the next may too
            if self._engine.repeatable and job.sampler:
                marks.add(len(job.prompt))  # the next turn reads the reply again from here
        job.marks = sorted(mark for mark in marks if mark > job.held)
        if job.started_at is None:
            job.started_at = time.perf_counter()
            job.cached = job.read = job.held
            self.prompt_tokens += len(job.prompt)
            self.cached_tokens += job.cached
        self.running.append(job)
        self.waiting.remove(job)
        if job.is_over:
            self.finish(job)
