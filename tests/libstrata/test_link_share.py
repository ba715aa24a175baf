"""How misses are shared between the CPU and the link, by itself, with simulated times."""

import subprocess

import numpy as np
import pytest
from helpers import ROOT, TESTS
from helpers.native import run, tool


@pytest.fixture(scope="module")
def excess(tmp_path_factory):
    """Plays spells of (layers, CPU's time, link's time). Gives the last one's time over the best split's."""
    program = tmp_path_factory.mktemp("link") / "link_share"
    run(tool("c++"), "-std=c++20", f"-I{ROOT / 'libstrata'}", TESTS / "native/link_share.cpp", "-o", program)

    def excess(hits, *spells):
        rng = np.random.default_rng(0)
        costs = np.vstack([np.tile(times, (layers, 1)) for layers, *times in spells])
        misses = rng.binomial(10, 1 - hits, len(costs))
        noisy = costs * rng.lognormal(0, 0.05, costs.shape)
        lines = "\n".join(f"{count} {cpu} {link}" for count, (cpu, link) in zip(misses, noisy, strict=True))
        done = subprocess.run([program], input=lines, capture_output=True, text=True, check=True)
        layers, cpu, link = spells[-1]
        best = [min(max(cpu * (count - n), link * n) for n in range(count + 1)) for count in misses[-layers:]]
        return np.loadtxt(done.stdout.splitlines())[-layers:].sum() / sum(best)

    return excess


@pytest.mark.parametrize("hits", [0.4, 0.7, 0.95])
@pytest.mark.parametrize(("cpu", "link"), [(0.3, 1), (1, 1.3), (2.2, 1.2), (4, 1.1), (1, 4)])
def test_the_split_is_near_the_best_after_twenty_tokens(excess, hits, cpu, link):
    """Kernels may read the link more slowly than a copy does."""
    assert excess(hits, (1000, cpu, link), (2000, cpu, link)) < 1.06


@pytest.mark.parametrize("stall", [(30, 1), (2, 30)], ids=["the CPU", "the link"])
def test_a_side_that_was_slow_for_a_while_gets_its_share_back(excess, stall):
    assert excess(0.5, (1000, *stall), (10_000, 2, 1), (1000, 2, 1)) < 1.06
