"""Every CPU build against NumPy, and the results that must not change by a single bit."""

from contextlib import closing

import numpy as np
import pytest
from helpers import kl
from numpy.testing import assert_array_equal

from strata._binding.blocks import dequantize
from strata._binding.engine import Engine, machine
from strata._binding.program import Weight
from strata._devices.conformance import encoders
from strata._devices.conformance.cases import TOKENS, Case, cases
from strata._gguf import FORMATS
from strata.backends._table import KINDS

CASES = cases()
ALL_CASES = CASES | encoders.cases()
BUILDS = machine().cpu_builds


def test_the_cases_reach_every_op():
    assert {op.kind for case in ALL_CASES.values() for op in case.program().instructions} == set(
        KINDS.values()
    )


@pytest.mark.parametrize("name", ALL_CASES)
def test_each_build_agrees_with_numpy_whatever_the_threads(name):
    case = ALL_CASES[name]
    expected = case.expected()
    for build in BUILDS:
        found = case.run(cpu=build, threads=1)
        assert case.error(found, expected) <= case.tolerance, build
        for threads in (2, 5):
            assert_array_equal(case.run(cpu=build, threads=threads), found, f"{build}, {threads} threads")


def extreme_rows(format):
    """Rows of 256 weights, whose blocks are one byte repeated, or two in turn."""
    fills = [0x00, 0x08, 0x7F, 0x80, 0x88, 0xFF]
    pairs = np.array([(a, b) for a in fills for b in fills], np.uint8)
    blocks = np.tile(pairs, format.block_bytes)[:, : format.block_bytes]
    # A block's own scale is near one of its ends, and must be finite.
    heads, tails = blocks.copy(), blocks.copy()
    heads[:, :4], tails[:, -4:] = 0x28, 0x28
    blocks = np.vstack([blocks, heads, tails])
    size = np.abs(dequantize(blocks, format.name)).max(1)
    return np.tile(blocks[(size > 1e-9) & (size < 1e9)], 256 // format.block_weights)


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.block_weights > 1])
def test_the_largest_codes_overflow_no_sum(name):
    rows = extreme_rows(FORMATS[name])
    matrix = Weight(FORMATS[name], 1, len(rows), 256, rows.size, rows.tobytes())
    inputs = Weight.constant(np.resize([127, -127], (TOKENS, 1)).repeat(256, 1))
    case = Case(lambda maker: maker.p.project(maker.p.embed(inputs), matrix))
    expected = case.expected()
    magnitudes = 127 * np.abs(dequantize(rows, name)).sum(1)  # of the terms, some of which cancel
    for build in BUILDS:
        assert np.max(np.abs(case.run(cpu=build) - expected) / magnitudes) < case.tolerance, build


def check_decode_rows_ignore_their_company(engine, tokens):
    start = engine.sequence()
    kl.feed(engine, start, tokens[:-8])
    window = tokens[-8:]

    sequence = start.fork()
    alone = np.vstack([kl.feed(engine, sequence, token, decode=True) for token in window[:, None]])
    assert_array_equal(kl.feed(engine, engine.sequence(), tokens)[-8:], alone, "as rows of a prompt")
    for count in range(2, 9):
        found = kl.feed(engine, start.fork(), window[:count], decode=True, tentative=count % 2 == 0)
        assert_array_equal(found, alone[:count], f"in a window of {count}")

    ours = kl.rows_of(engine, start.fork(), window, decode=True)
    prompt = kl.rows_of(engine, engine.sequence(), tokens[:45])
    others = [kl.rows_of(engine, start.fork(), tokens[i : 2 * i], decode=True) for i in range(1, 9)]
    engine.step([prompt, *others[:3], ours, *others[3:]])
    assert_array_equal(ours.logits, alone, "beside other sequences and prompt rows")


@pytest.mark.parametrize("name", CASES)
def test_an_ops_decode_rows_ignore_their_company(name):
    program = CASES[name].program()
    tokens = np.random.default_rng(2).integers(TOKENS, size=69, dtype=np.int32)
    for build in BUILDS:
        with closing(Engine(program, context=128, max_rows=128, max_outputs=128, cpu=build)) as engine:
            check_decode_rows_ignore_their_company(engine, tokens)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("attend") and "576" not in name])
def test_attention_keeps_its_bits_over_several_blocks_of_keys(name):
    tokens = np.random.default_rng(3).integers(TOKENS, size=261, dtype=np.int32)
    with closing(Engine(CASES[name].program(), context=320, max_rows=320, max_outputs=320)) as engine:
        check_decode_rows_ignore_their_company(engine, tokens)


@pytest.mark.parametrize("kv", ["f16", "int8"])
@pytest.mark.parametrize("build", BUILDS)
def test_a_models_decode_rows_ignore_their_company(mini_path, build, kv):
    # The window crosses a page's end, at a length where the indexer drops blocks.
    with kl.open_engine(mini_path, kv, cpu=build) as engine:
        check_decode_rows_ignore_their_company(engine, kl.texts("mini")["medium"].ids[:197])


@pytest.mark.parametrize("build", BUILDS)
def test_a_models_logits_are_right_and_the_same_whatever_the_threads(mini_path, build):
    text = kl.texts("mini")["medium"].first(500)

    def run(threads):
        with kl.open_engine(mini_path, cpu=build, threads=threads) as engine:
            sequence = engine.sequence()
            prompt = kl.feed(engine, sequence, text.ids[:-3])
            return np.vstack([prompt, kl.feed(engine, sequence, text.ids[-3:], decode=True)])

    found = run(1)
    assert text.kl(found).mean() < kl.CPU_LIMITS["mini"]
    for threads in (2, 3, 7):
        assert_array_equal(run(threads), found)
