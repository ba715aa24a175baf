"""What each step computes: which jobs give it rows, and how many."""

import time

import numpy as np

from strata._binding.engine import VERIFICATION_ROWS, Engine, Work
from strata._binding.native import AbortedError
from strata._errors import OutOfMemoryError
from strata._scheduling.admission import Admission
from strata._scheduling.job import Job
from strata._scheduling.sights import are_encoded, release_before, rows_between
from strata._scheduling.step_cost import StepCost

# With fewer prompt rows a step is about as short as a decode step, and running replies simply join it.
WORTH_INTERLEAVING = 64


class Stepper:
    def __init__(self, engine: Engine, jobs: Admission) -> None:
        self._engine = engine
        self._jobs = jobs
        self._cost = StepCost()

    def advance(self) -> bool:
        """Run one step, or decode until something changes. False if no job has anything to compute."""
        running = self._jobs.running.copy()
        jobs = [job for job in running if not job.paused and self._can_see(job)][: self._engine.max_outputs]
        jobs = [job for job in jobs if job.suspect][:1] or jobs
        if not jobs:
            return len(self._jobs.running) < len(running)  # if so, a job that waits may start now
        works: dict[Job, Work] = {}
        try:
            if any(len(job.unread) or job.suspect for job in jobs):
                works = self._plan(jobs)
                jobs = list(works)
                self._step(works)
            else:
                sequences = [job.sequence for job in jobs if job.sequence is not None]
                self._engine.decode(sequences, [job.sampler for job in jobs if job.sampler])
            return True
        except AbortedError:
            return True
        except Exception as error:
            failure = error
        if isinstance(failure, OutOfMemoryError):
            rows = sum(work.rows for work in works.values())
            works.clear()  # they and the error's frames would keep sequences from being freed
            self._jobs.make_room(jobs[0], rows, failure.with_traceback(None))
        elif len(jobs) == 1:
            self._jobs.finish(jobs[0], failure)
        else:  # a failed step changes nothing, so each can try alone, and only the cause fails again
            for job in jobs:
                job.suspect = True
        return True

    def _can_see(self, job: Job) -> bool:
        """Whether the pictures of its next step are encoded. If one cannot be, the job fails."""
        try:
            return not job.sights or are_encoded(job.sights, job.held, job.held + self._engine.max_rows)
        except Exception as error:
            self._jobs.finish(job, error)
            return False

    def _plan(self, jobs: list[Job]) -> dict[Job, Work]:
        """A row for each job that is decoding, and what is left for prompts, the shortest first."""
        engine = self._engine
        streams = {
            job: Work(job.sequence, sampler=job.sampler, decode=True)
            for job in jobs
            if job.sequence is not None and not len(job.unread)
        }
        unread = sum(len(job.unread) for job in jobs)
        rows = max(1, engine.rows_that_fit(unread) - len(streams))
        outputs = engine.max_outputs - len(streams)
        if engine.interleaves and unread > WORTH_INTERLEAVING:
            for work in streams.values():
                work.interleaved = True
        elif streams:
            rows = self._cost.rows_beside_streams(rows)

        left = {job: len(job.unread) for job in jobs}
        for job in self._jobs.waiting:  # a short prompt must not wait at the pace of a long leader
            if job.leader in left and job.behind_leader:
                left[job.leader] = min(left[job.leader], len(job.unread) - job.leader.held)
        works = dict(streams)
        for job in sorted(jobs, key=left.__getitem__):
            if len(job.unread) and rows > 0 and outputs > 0:
                works[job] = work = self._next_chunk(job, min(rows, job.most_rows), outputs)
                rows -= work.rows
                outputs -= 1 if work.logits is None else len(work.logits)
        return works

    def _next_chunk(self, job: Job, most_rows: int, most_outputs: int) -> Work:
        assert job.sequence is not None
        left = len(job.unread)
        start = job.held
        rows = -(-left // -(-left // most_rows))  # the fewest chunks, all of a size
        # A reply that lost its state is computed again. To repeat its bits, that takes the same kernels.
        replays = self._engine.repeatable and start >= len(job.prompt)
        if self._engine.repeatable:
            rows = min(rows, VERIFICATION_ROWS if replays else len(job.prompt) - start)
        logits = None
        if job.logits is not None or job.scores:
            quiet = max(0, left - job.outputs)  # rows before the first whose logits are wanted
            rows = min(rows, quiet + most_outputs)
            if rows > quiet and job.logits is not None:
                logits = job.logits[job.outputs - left + quiet :][: rows - quiet]
            elif rows > quiet:
                logits = np.empty((rows - quiet, self._engine.vocabulary), np.float32)
        sampler = job.sampler if rows == left else None
        if logits is None and sampler is None:  # the engine finds a NaN by the logits that it reaches
            logits = np.empty((1, self._engine.vocabulary), np.float32)
        return Work(
            job.sequence,
            job.unread[:rows],
            sampler,
            logits,
            decode=replays,
            values=rows_between(job.sights, start, start + rows),
            snapshot_rows=[mark - start for mark in job.marks if start < mark <= start + rows],
            upcoming=job.unread[rows : 2 * rows],
        )

    def _step(self, works: dict[Job, Work]) -> None:
        started = time.perf_counter()
        self._engine.step(list(works.values()))
        now = time.perf_counter()
        self._cost.note(sum(work.rows for work in works.values() if not work.decode), now - started)
        for job, work in works.items():
            job.suspect = False
            if work.tokens is not None:
                scored = job.outputs - (len(job.unread) - work.rows)
                if job.scores and work.logits is not None and scored > 0:
                    job.scores.take(scored - len(work.logits), work.logits)
                job.unread = job.unread[work.rows :]
                job.snapshots += work.snapshots
                release_before(job.sights, job.held)
                if work.sampler and job.first_token_at is None:
                    job.first_token_at = now  # before `read`, which lets the reader go on to the tokens
                job.read = max(job.read, min(len(job.prompt), job.held))
                job.changed.notify()
