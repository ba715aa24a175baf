"""The engine through its bindings: state, run-ahead decoding, refusals and the thread pool."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, kl
from helpers.kl import feed, rows_of
from helpers.scripted import wait_until
from helpers.systems import linux_only
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import PAGE_TOKENS, Engine, Work
from strata._binding.native import AbortedError, lib
from strata._binding.program import Program, Value, Weight
from strata._gguf import FORMATS, open_pack

IDS = kl.texts("mini")["medium"].ids
START = 188  # a window from here crosses a page's end, and the indexer is already dropping blocks
RUN_AHEAD = lib.STRATA_RUN_AHEAD


@pytest.fixture(scope="module")
def engine(mini_path):
    with kl.open_engine(mini_path, "int8", context=512) as engine:
        yield engine


def grown(engine, length):
    sequence = engine.sequence()
    engine.step([Work(sequence, IDS[:length])])
    return sequence


@pytest.fixture
def start(engine):
    return grown(engine, START)


def future(engine, sequence):
    """The logits of enough further tokens to show a fault in any kind of state."""
    return feed(engine, sequence.fork(), IDS[300:312], decode=True)


def sampler_for(engine, max_tokens=200, **options):
    return engine.sampler(max_tokens=max_tokens, **options)


def read(sampler):
    tokens, ended = sampler.read(0)
    return [token.id for token in tokens], ended


@pytest.mark.parametrize("kept", range(9))
def test_a_window_leaves_no_trace_of_the_rows_taken_back(engine, start, kept):
    plain = start.fork()
    for token in IDS[START : START + kept, None]:
        feed(engine, plain, token, decode=True)
    feed(engine, start, IDS[START : START + 8], decode=True, tentative=True)
    assert start.floor == START
    start.keep(START + kept)
    assert_array_equal(start.tokens(), IDS[: START + kept])
    assert_array_equal(future(engine, start), future(engine, plain))


def test_windows_follow_each_other_and_fork(engine, start):
    plain = start.fork()
    for kept in (3, 0, 8, 1):
        window = IDS[len(plain) :][:8]
        feed(engine, start, window, decode=True, tentative=True)
        whole, start = start, start.fork()
        start.keep(len(plain) + kept)
        assert_array_equal(future(engine, whole), future_after(engine, plain, window))
        if kept:
            feed(engine, plain, window[:kept], decode=True)
    assert_array_equal(future(engine, start), future(engine, plain))


def future_after(engine, sequence, tokens):
    fork = sequence.fork()
    feed(engine, fork, tokens, decode=True)
    return future(engine, fork)


@pytest.mark.parametrize("length", [0, START - 1, START + 1])
def test_recurrent_state_cannot_be_rewound_outside_a_window(start, length):
    with pytest.raises(ValueError, match=f"can keep {START} to {START} tokens, not {length}"):
        start.keep(length)


def test_snapshots_in_mid_chunk_change_nothing_and_go_on_like_their_source(engine):
    cuts = [1, 64, 131, 190, 200]
    work = rows_of(engine, engine.sequence(), IDS[:200], snapshot_rows=cuts)
    engine.step([work])
    assert_array_equal(work.logits, feed(engine, engine.sequence(), IDS[:200]))
    for cut, snapshot in zip(cuts, work.snapshots, strict=True):
        assert_array_equal(snapshot.tokens(), IDS[:cut])
        assert_array_equal(future(engine, snapshot), future(engine, grown(engine, cut)), f"after {cut}")


def test_forks_share_state_until_they_write(engine, start):
    expected, before = future(engine, start), engine.state_bytes
    forks = [start.fork() for _ in range(3)]
    assert engine.state_bytes == before
    engine.step([Work(fork, IDS[i : i + 2], decode=True) for i, fork in enumerate(forks)])
    assert engine.state_bytes == before + 3 * (engine.page_bytes + engine.recurrent_bytes)
    assert_array_equal(future(engine, start), expected)
    assert_array_equal(future(engine, forks[1]), future_after(engine, start, IDS[1:3]))
    del forks
    assert engine.state_bytes == before


def test_a_fork_outlives_its_source_and_ignores_its_writes(engine):
    source = grown(engine, 100)
    fork, expected = source.fork(), future(engine, source)
    feed(engine, source, IDS[:50])
    del source
    assert_array_equal(future(engine, fork), expected)


@pytest.mark.parametrize("window", [0, 5])
def test_an_export_goes_on_in_another_engine(mini_path, engine, start, window):
    if window:
        feed(engine, start, IDS[:window], decode=True, tentative=True)
        start.keep(START + 2)
    with kl.open_engine(mini_path, "int8", threads=1) as other:
        restored = other.restore(start.export())
        assert_array_equal(restored.tokens(), start.tokens())
        assert restored.floor == start.floor
        assert_array_equal(future(other, restored), future(engine, start))


def test_an_empty_sequence_can_be_exported(engine):
    empty = engine.sequence()
    assert_array_equal(future(engine, engine.restore(empty.export())), future(engine, empty))


def with_word(data, index, value):
    data[: 4 * index + 4].view(np.uint32)[index] = value
    return data


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: np.append(data, np.uint8(0)), "damaged"),
        (lambda data: with_word(data, 0, 0), "no exported sequence"),
        (lambda data: with_word(data, 1, 2), "version 1"),
        (lambda data: with_word(data, 4, 2**32 - 1), "damaged"),
        (lambda data: with_word(data, 5, 9), "damaged"),
        (lambda data: with_word(data, 6, 4096), "outside the vocabulary"),
    ],
)
def test_a_damaged_export_is_refused(engine, start, damage, cause):
    before = engine.state_bytes
    with pytest.raises(ValueError, match=cause):
        engine.restore(damage(start.export()))
    assert engine.state_bytes == before


def test_an_export_with_another_layout_is_refused(mini_path, start):
    with kl.open_engine(mini_path, "f16") as other, pytest.raises(ValueError, match="another layout"):
        other.restore(start.export())


def test_an_aborted_step_changes_nothing(engine, start):
    expected, before, sampler = future(engine, start), engine.state_bytes, sampler_for(engine)
    engine.abort()
    with pytest.raises(AbortedError):
        engine.step([Work(start, IDS[:150], sampler, snapshot_rows=[70])])
    assert (len(start), engine.state_bytes, sampler.last) == (START, before, -1)
    assert_array_equal(future(engine, start), expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tokens": np.int32([1, 4096])}, "token id 4096 is outside the vocabulary of 4096"),
        ({"tokens": np.int32([-1])}, "token id -1"),
        ({"tokens": IDS[:325]}, "needs 513 tokens, and the context holds 512"),
        ({"tokens": IDS[:600]}, "at most 512 rows"),
        ({"tokens": IDS[:0]}, "no token to add"),
        ({}, "no token to add"),
        ({"tokens": IDS[:9], "tentative": True}, "at most 8 rows"),
        ({"tokens": IDS[:4], "tentative": True, "snapshot_rows": [2]}, "no snapshots"),
        ({"tokens": IDS[:4], "snapshot_rows": [2, 2]}, "must rise"),
        ({"tokens": IDS[:4], "snapshot_rows": [5]}, "must rise"),
        ({"tokens": IDS[:1], "logits": np.empty((2, 4096), np.float32)}, "logit_rows"),
    ],
)
def test_a_refused_step_changes_no_sequence(engine, start, fields, cause):
    expected, bystander = future(engine, start), start.fork()
    with pytest.raises(ValueError, match=cause):
        engine.step([Work(bystander, IDS[:3]), Work(start, **fields)])
    for sequence in (start, bystander):
        assert_array_equal(future(engine, sequence), expected)


def test_a_step_takes_each_sequence_once_and_only_its_own(mini_path, engine, start):
    with pytest.raises(ValueError, match="twice"):
        engine.step([Work(start, IDS[:1]), Work(start, IDS[:1])])
    with kl.open_engine(mini_path) as other, pytest.raises(ValueError, match="another engine"):
        other.step([Work(start, IDS[:1])])


def test_the_state_limit_fails_a_step_and_no_more(mini_path, engine):
    limit = engine.bytes_for(2 * PAGE_TOKENS)
    with kl.open_engine(mini_path, "int8", state_limit=limit) as small:
        sequence = grown(small, PAGE_TOKENS)
        expected, before = future(small, sequence), small.state_bytes
        with pytest.raises(strata.OutOfMemoryError, match=f"limit of {limit} bytes"):
            feed(small, sequence, IDS[: PAGE_TOKENS + 1])
        assert small.state_bytes == before
        assert_array_equal(future(small, sequence), expected)
        del sequence
        assert len(grown(small, 2 * PAGE_TOKENS)) == 2 * PAGE_TOKENS


def begin(engine, sequence, sampler):
    engine.step([Work(sequence, IDS[START : START + 1], sampler, decode=True)])
    return sampler


def test_decoding_runs_ahead_as_far_as_its_bound_and_equals_single_steps(engine, start):
    stepped, token, expected = start.fork(), IDS[START], []
    for _ in range(RUN_AHEAD + 5):
        expected.append(token := feed(engine, stepped, np.int32([token]), decode=True).argmax())

    sampler = begin(engine, start, sampler_for(engine, max_tokens=len(expected)))
    for _ in range(2):
        engine.decode([start], [sampler])
        assert (len(start), sampler.ready, sampler.ended) == (START + RUN_AHEAD, False, False)
    assert read(sampler) == (expected[:RUN_AHEAD], False)
    engine.decode([start], [sampler])
    assert read(sampler) == (expected[RUN_AHEAD:], True)


def test_a_seeded_reply_ignores_its_neighbour_whose_stop_token_returns_control(engine, start):
    def replying(**options):
        sequence = start.fork()
        return sequence, begin(engine, sequence, sampler_for(engine, temperature=1, seed=7, **options))

    sequence, sampler = replying(max_tokens=12)
    engine.decode([sequence], [sampler])
    alone, _ = read(sampler)
    length = alone.index(alone[6]) + 1
    sequences, samplers = zip(replying(), replying(stop_tokens=[alone[6]]), strict=True)
    engine.decode(sequences, samplers)
    assert [read(sampler) for sampler in samplers] == [(alone[:length], False), (alone[:length], True)]


def test_decoding_yields_after_a_step_and_stops_when_cancelled(engine, start):
    sampler = begin(engine, start, sampler_for(engine))
    engine.yield_now()
    engine.decode([start], [sampler])
    assert len(read(sampler)[0]) == 2
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(sampler.read, 60)
        sampler.cancel()
        assert reader.result() == ([], True)
    engine.decode([start], [sampler])
    assert len(start) == START + 2


def ones(*shape):
    return Weight.constant(np.ones(shape))


def in_file(name, offset=0):
    return Weight(FORMATS["F32"], 1, 4, 8, 128, Path(__file__).with_name(name), offset)


INVALID = {
    "no GATHER": lambda p, x: p.silu(x),
    "cannot come after GATHER": lambda p, x: p.convolve(p.gather(x), ones(8, 4)),
    r"op 2 \(kind 5\).*columns \* heads == in0": lambda p, x: p.project(p.gather(x), ones(4, 9)),
    r"divides\(heads, out\)": lambda p, x: p.gather(p.norm(x, ones(8), groups=3)),
    "out / 2 <= in0": lambda p, x: p.gather(p.route(x, used=9)),
    "in1 is missing": lambda p, x: p.gather(p.hyper_mix(x, None, count=2)),
    "outside its buffer": lambda p, x: p.gather(Value(x.buffer, 4, 8)),
    "overlaps the output": lambda p, x: p.gather(p.add(x, into=x)),
    "holds nothing yet": lambda p, x: (p.gather(x), p.silu(x)),
    "no whole blocks": lambda p, x: p.project(p.gather(x), replace(ones(4, 8), format=FORMATS["Q8_0"])),
    "past the end of its file": lambda p, x: p.project(p.gather(x), in_file("test_engine.py", 1 << 20)),
    "cannot map .*absent": lambda p, x: p.project(p.gather(x), in_file("absent")),
    "size <= table_rows": lambda p, x: p.gather(p.ngram_embed(ones(4, 8), [1, 3], [2], [3], boundary=0)),
}


@pytest.mark.parametrize("cause", INVALID)
def test_an_invalid_program_is_refused_with_its_cause(cause):
    program = Program(epsilon=1e-6, kv="f16")
    INVALID[cause](program, program.embed(ones(4, 8)))
    with pytest.raises(strata.ModelFileError, match=cause):
        Engine(program, context=8)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(
    "tensor",
    [
        "token_embd",
        "blk.0.ssm_out",
        "blk.1.ffn_gate_inp",
        "blk.2.ffn_up_exps",
        "blk.3.attn_k",
        "output_hc_norm",
    ],
)
def test_weights_that_are_not_numbers_give_an_error(mini_path, tmp_path, tensor, decode):
    place = open_pack(mini_path).tensors[f"{tensor}.weight"]
    data = np.fromfile(mini_path, np.uint8)
    data[place.offset :][: place.nbytes] = 0xFF  # a NaN in every width of float, block scales included
    data.tofile(tmp_path / "nan.gguf")
    with kl.open_engine(tmp_path / "nan.gguf", "int8") as damaged:
        sequence, sampler = damaged.sequence(), sampler_for(damaged)
        with pytest.raises(strata.BackendError, match="not a finite number"):
            damaged.step([Work(sequence, IDS[:140], sampler, decode=decode)])
        assert (len(sequence), sampler.last, damaged.state_bytes) == (0, -1, 0)


@linux_only("it reads /proc")
def test_the_default_threads_follow_affinity(mini_path):
    script = f"""
import os
from helpers import kl
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
before = set(os.listdir("/proc/self/task"))
with kl.open_engine({str(mini_path)!r}) as engine:
    print(engine.threads, len(set(os.listdir("/proc/self/task")) - before))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=TESTS, text=True)
    assert output.split() == ["1", "0"]


@linux_only("it reads /proc")
def test_the_pool_keeps_the_affinity_sleeps_when_idle_and_ends_with_the_engine(mini_path):
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())

    def activity():
        keys = ("State", "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
        lines = [line for worker in workers for line in (worker / "status").read_text().splitlines()]
        return [line for line in lines if line.startswith(keys)]

    with kl.open_engine(mini_path, threads=4) as engine:
        workers = set(tasks.iterdir()) - before
        assert [os.sched_getaffinity(int(worker.name)) for worker in workers] == 3 * [os.sched_getaffinity(0)]
        grown(engine, 64)

        def asleep():
            seen = activity()
            time.sleep(0.1)
            return activity() == seen and sum("sleeping" in line for line in seen) == 3

        wait_until(asleep)
    wait_until(lambda: not workers & set(tasks.iterdir()))
