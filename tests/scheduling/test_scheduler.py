"""The scheduler over a fake engine, whose next token is a checksum of the sequence."""

import threading
import time
import weakref
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.scripted import PATIENCE, wait_until

import strata
from strata._binding.engine import Work
from strata._binding.native import AbortedError
from strata._scheduling import Job, PrefixCache, Scheduler, stepping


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
    repeatable = interleaves = False
    poison = None  # a token that fails its step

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

    def rows_that_fit(self, unread):
        return self.max_rows

    def spend(self, decode_rows, prompt_rows):
        pass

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
        if any(work.tokens is not None and self.poison in work.tokens for work in works):
            raise strata.BackendError("not a number")
        self.steps.append((decoding, rows - decoding))
        self.spend(*self.steps[-1])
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


def test_any_number_of_jobs_may_wait(engine, scheduler):
    jobs = [job(i, tokens=2) for i in range(1000)]
    run(engine, scheduler, *jobs)
    assert all(each.sampler.picked == alone(each) for each in jobs)


def test_a_job_that_fails_a_step_fails_alone(engine, scheduler):
    engine.poison = 300
    streams, bad = [job(10 * i) for i in range(4)], job(100, length=300)
    run(engine, scheduler, *streams, bad)
    assert isinstance(bad.error, strata.BackendError)
    assert all(each.sampler.picked == alone(each) for each in streams)


@pytest.fixture
def clock(engine, monkeypatch):
    """Steps take `cost(prompt rows)` on a clock of their own. `pauses` are those beside a stream."""
    clock = SimpleNamespace(now=0.0, pauses=[], perf_counter=lambda: clock.now)

    def spend(decode_rows, prompt_rows):
        seconds = clock.cost(prompt_rows) if prompt_rows else 0
        clock.now += seconds
        clock.pauses += [seconds] * bool(decode_rows and prompt_rows)

    engine.spend, engine.max_rows = spend, 8192
    monkeypatch.setattr(stepping, "time", clock)
    return clock


def read_beside_a_stream(engine, scheduler, clock):
    """The seconds that a second prompt of 4,096 takes, once the first has shown what steps cost."""
    engine.go.set()
    scheduler.submit(stream := job(0, tokens=10**9))
    wait_until(lambda: stream.sampler.picked)
    for first in (10_000, 20_000):
        started, clock.pauses[:] = clock.now, []
        scheduler.submit(prompt := job(first, length=4096, tokens=1))
        wait_until(lambda prompt=prompt: prompt.finished)
    return clock.now - started


def test_steps_with_a_fixed_cost_stay_long_beside_a_stream(engine, scheduler, clock):
    clock.cost = lambda rows: 0.65 * (1 - 0.98**rows) + rows / 20_000  # a pass over the experts in use
    assert clock.cost(4096) / read_beside_a_stream(engine, scheduler, clock) > 0.9


@pytest.mark.parametrize("rate", [300, 10_000])
def test_steps_without_one_are_cut_to_a_short_pause(engine, scheduler, clock, rate):
    clock.cost = lambda rows: 0.01 + rows / rate
    assert clock.cost(4096) / read_beside_a_stream(engine, scheduler, clock) > 0.9
    assert max(clock.pauses) <= 0.25


def test_an_engine_that_interleaves_reads_waiting_prompts_in_one_step(engine, scheduler):
    engine.interleaves, engine.max_rows, flags = True, 4096, []
    step = engine.step
    engine.step = lambda works: flags.append([work.interleaved for work in works]) or step(works)
    engine.go.set()
    scheduler.submit(stream := job(0, tokens=10**9))
    wait_until(lambda: stream.sampler.picked)
    prompts = [job(10_000 * i, length=1000, tokens=1) for i in (1, 2, 3)]
    scheduler.call(lambda _: scheduler._arrivals.extend(prompts))
    wait_until(lambda: all(each.finished for each in prompts))
    assert (1, 3000) in engine.steps
    assert [True, False, False, False] in flags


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
    paused = job(0, pause_at=1, deadline=time.perf_counter() + 0.2)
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
