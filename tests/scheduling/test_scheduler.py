"""The scheduler over a fake engine, whose next token is a checksum of the sequence."""

import threading
import time
import weakref
from dataclasses import fields

import numpy as np
import pytest
from helpers.scripted import PATIENCE, wait_until

import strata
from strata._binding.engine import Work
from strata._binding.native import AbortedError
from strata._scheduling import Job, PrefixCache, Scheduler
from strata._scheduling.scheduler import MOST_WAITING


def next_token(tokens):
    return (sum(tokens) + len(tokens)) % 1000


def alone(job):
    tokens = job.prompt.tolist()
    for _ in range(job.sampler.limit):
        tokens.append(next_token(tokens))
    return tokens[len(job.prompt) :]


class FakeSequence:
    floor = 0

    def __init__(self, engine, ids):
        self.engine, self.ids = engine, list(ids)
        engine.sequences.add(self)

    def __len__(self):
        return len(self.ids)

    def tokens(self):
        return np.array(self.ids, np.int32)

    def fork(self):
        return FakeSequence(self.engine, self.ids)

    def keep(self, length):
        del self.ids[length:]


class FakeSampler:
    def __init__(self, limit, pause_at):
        self.limit, self.pause_at, self.picked, self.cancelled = limit, pause_at, [], False

    ended = property(lambda self: self.cancelled or len(self.picked) == self.limit)
    ready = property(lambda self: not self.ended and len(self.picked) != self.pause_at)
    last = property(lambda self: self.picked[-1])

    def cancel(self):
        self.cancelled = True


class FakeEngine:
    """A token takes a byte. Steps wait for `go`, and fail past `memory`, unknown to the scheduler."""

    max_rows, max_outputs, recurrent_bytes, vocabulary = 64, 8, 0, 1000

    def __init__(self):
        self.state_limit = self.memory = 10**6
        self.sequences = weakref.WeakSet()
        self.steps = []  # each one's decode rows and prompt rows
        self.go, self.stepping = threading.Event(), threading.Event()
        self.aborted = self.closed = False

    state_bytes = property(lambda self: sum(len(ref() or ()) for ref in self.sequences.data.copy()))

    def counters(self):
        return dict.fromkeys([field.name for field in fields(strata.Stats)][4:], 0)

    def bytes_for(self, tokens):
        return tokens

    def sequence(self):
        return FakeSequence(self, [])

    def step(self, works):
        self.stepping.set()
        self.go.wait(PATIENCE)
        if self.aborted:
            self.aborted = False
            raise AbortedError
        rows, decoding = sum(work.rows for work in works), sum(work.decode for work in works)
        if self.state_bytes + rows > self.memory:
            raise strata.OutOfMemoryError("full")
        self.steps.append((decoding, rows - decoding))
        for work in works:
            work.sequence.ids += [work.sampler.last] if work.tokens is None else work.tokens.tolist()
            if work.sampler:
                work.sampler.picked.append(next_token(work.sequence.ids))

    def decode(self, sequences, samplers):
        self.step([Work(a, sampler=b, decode=True) for a, b in zip(sequences, samplers, strict=True)])

    def yield_now(self):
        pass

    def abort(self):
        self.aborted = True

    def close(self):
        self.closed = True


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def scheduler(engine):
    scheduler = Scheduler(engine, PrefixCache())
    yield scheduler
    engine.go.set()
    scheduler.close()


def job(first, length=4, tokens=10, pause_at=None, **fields):
    prompt = np.arange(first, first + length, dtype=np.int32)
    return Job(prompt=prompt, sampler=FakeSampler(tokens, pause_at), **fields)


def hold(engine, scheduler):
    """Keep the worker in a step, so that what is submitted next arrives together."""
    scheduler.submit(job(9000, tokens=1))
    assert engine.stepping.wait(PATIENCE)


def run(engine, scheduler, *jobs):
    hold(engine, scheduler)
    for each in jobs:
        scheduler.submit(each)
    engine.go.set()
    wait_until(lambda: all(each.finished for each in jobs))
    del engine.steps[0]


def test_concurrent_jobs_share_their_steps(engine, scheduler):
    jobs = [job(10 * i) for i in range(8)]
    run(engine, scheduler, *jobs)
    assert engine.steps == [(0, 32)] + 9 * [(8, 0)]
    assert all(each.sampler.picked == alone(each) for each in jobs)


def test_jobs_beyond_one_step_wait_their_turn(engine, scheduler):
    jobs = [job(10 * i) for i in range(20)]
    run(engine, scheduler, *jobs)
    assert max(decoding for decoding, _ in engine.steps) == engine.max_outputs
    assert all(each.sampler.picked == alone(each) for each in jobs)


def test_a_long_prompt_is_interleaved_with_a_running_stream(engine, scheduler):
    long, short = job(100, length=1000, tokens=1), job(0, tokens=60)
    run(engine, scheduler, long, short)
    assert all(decoding == 1 for decoding, _ in engine.steps[1:])
    assert max(map(sum, engine.steps)) <= engine.max_rows
    assert (long.sampler.picked, short.sampler.picked) == (alone(long), alone(short))


def question(ending, shared=640, length=4, **fields):
    made = job(0, length=shared + length, **fields)
    made.prompt[shared:] = 5000 + ending
    return made


def test_concurrent_jobs_read_what_they_share_once_and_then_run_together(engine, scheduler):
    engine.state_limit = 640 + 6 * 300  # room for the shared part only once
    jobs = [question(i) for i in range(6)]
    run(engine, scheduler, *jobs)
    assert sum(prompt for _, prompt in engine.steps) == 640 + 6 * 4
    assert [each.cached for each in jobs] == [0] + 5 * [640]
    assert max(decoding for decoding, _ in engine.steps) == 6
    assert all(each.sampler.picked == alone(each) for each in jobs)


def test_a_short_prompt_waits_only_for_what_it_shares(engine, scheduler):
    long, other = question(0, shared=128, length=2000), job(3000, length=1000)
    short, unrelated = question(1, shared=128, tokens=1), job(7000, tokens=1)
    run(engine, scheduler, long, other, short, unrelated)
    assert short.cached == 128
    assert unrelated.finished_at < short.finished_at < other.first_token_at < long.first_token_at


def test_nobody_waits_for_what_the_cache_holds(engine, scheduler):
    run(engine, scheduler, question(0))
    engine.steps.clear()
    jobs = [question(i) for i in (1, 2)]
    engine.go.clear()
    engine.stepping.clear()
    run(engine, scheduler, *jobs)
    assert engine.steps[0] == (0, 8)


def test_followers_outlive_a_cancelled_leader(engine, scheduler):
    leader, *followers = (question(i) for i in range(3))
    step = engine.step

    def cancelling(works):
        step(works)
        leader.cancelled = leader.held > 200

    engine.step = cancelling
    run(engine, scheduler, leader, *followers)
    assert 200 < leader.read == followers[0].cached < followers[1].cached == 640
    assert all(each.sampler.picked == alone(each) for each in followers)


def test_the_queue_is_bounded(engine, scheduler):
    hold(engine, scheduler)
    for i in range(MOST_WAITING):
        scheduler.submit(job(i))
    with pytest.raises(strata.BusyError, match="queued"):
        scheduler.submit(job(0))
    assert scheduler.stats().queued == MOST_WAITING


def test_jobs_that_do_not_fit_together_queue(engine, scheduler):
    engine.state_limit = engine.memory = 500
    jobs = [job(1000 * i, length=200) for i in range(3)]
    run(engine, scheduler, *jobs)
    assert max(decoding for decoding, _ in engine.steps) == 1
    assert all(each.sampler.picked == alone(each) for each in jobs)


def test_replies_that_outgrow_memory_take_turns(engine, scheduler):
    engine.memory = 100
    jobs = [job(100 * i, length=10, tokens=80) for i in range(3)]
    run(engine, scheduler, *jobs)
    assert all(each.sampler.picked == alone(each) for each in jobs)
    assert sum(prompt for _, prompt in engine.steps) < 300


def test_a_job_that_cannot_fit_fails_alone(engine, scheduler):
    engine.memory = 100
    large, small = job(100, length=200), job(0)
    run(engine, scheduler, large, small)
    assert isinstance(large.error, strata.OutOfMemoryError)
    assert small.sampler.picked == alone(small)


def test_a_paused_job_gives_up_its_memory_and_carries_on_later(engine, scheduler):
    engine.memory = 100
    slow, other = job(0, length=50, pause_at=2), job(100, length=10, tokens=80)
    engine.go.set()
    scheduler.submit(slow)
    wait_until(lambda: slow.paused)
    scheduler.submit(other)
    wait_until(lambda: other.finished)
    slow.sampler.pause_at = None
    scheduler.wake()
    wait_until(lambda: slow.finished)
    assert (slow.sampler.picked, other.sampler.picked) == (alone(slow), alone(other))


def test_a_deadline_passes_while_the_worker_sleeps(engine, scheduler):
    paused = job(0, pause_at=1, deadline=time.monotonic() + 0.2)
    run(engine, scheduler, paused)
    assert isinstance(paused.error, TimeoutError)


def test_cancelling_aborts_a_prompt_and_spares_the_others(engine, scheduler):
    long, other = job(100, length=1000), job(0)
    scheduler.submit(long)
    assert engine.stepping.wait(PATIENCE)
    scheduler.submit(other)
    scheduler.cancel(long)
    engine.go.set()
    wait_until(lambda: other.finished)
    assert (long.finished, long.read, long.error) == (True, 0, None)
    assert other.sampler.picked == alone(other)


def test_closing_ends_running_and_queued_work(engine, scheduler):
    running, queued = job(0), job(10)
    scheduler.submit(running)
    assert engine.stepping.wait(PATIENCE)
    scheduler.submit(queued)
    task = scheduler.call(len)
    closer = threading.Thread(target=scheduler.close)
    closer.start()
    wait_until(lambda: engine.aborted)
    engine.go.set()
    closer.join()
    assert {type(running.error), type(queued.error), type(task.exception())} == {strata.ClosedError}
    assert engine.closed
    with pytest.raises(strata.ClosedError):
        scheduler.submit(job(0))
