"""The expert cache's policy by itself, on traces with a row for each token and an expert for each route."""

import subprocess

import numpy as np
import pytest
from helpers import ROOT, TESTS, kl
from helpers.native import run, tool

import strata
from strata.backends import Backend

EXPERTS, SHARE = 768, 0.35  # as many as Granite has, and about what a 24 GB GPU holds of Flash-Next's
SLOTS = int(SHARE * EXPERTS)


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Gives each token's share of hits, and the copies that it starts for each of its routes."""
    source, program = ROOT / "libstrata", tmp_path_factory.mktemp("policy") / "policy"
    files = TESTS / "native/policy.cpp", source / "offload/policy.cpp"
    run(tool("c++"), "-std=c++20", f"-I{source}", *files, "-o", program)

    def play(trace):
        words = " ".join(map(str, [EXPERTS, SLOTS, trace.shape[1], *trace.flat]))
        done = subprocess.run([program], input=words, capture_output=True, text=True, check=True)
        return np.loadtxt(done.stdout.splitlines()).T / trace.shape[1]

    return play


def best_fixed_hits(trace):
    """With hindsight."""
    return np.sort(np.bincount(trace.flat, minlength=EXPERTS))[-SLOTS:].sum() / trace.size


def synthetic(seed, tokens, skew):
    rng = np.random.default_rng(seed)
    liking = skew * rng.normal(size=EXPERTS)
    return np.argsort(-(liking + rng.gumbel(size=(tokens, EXPERTS))), axis=1)[:, :24]


def test_it_follows_a_change_of_topic(play):
    before, after = synthetic(0, 500, skew=2), synthetic(1, 500, skew=2)
    hits, _ = play(np.vstack([before, after]))
    assert hits[400:500].mean() > 0.95 * best_fixed_hits(before)
    assert hits[700:800].mean() > 0.95 * best_fixed_hits(after)


def test_it_hardly_copies_where_routing_has_no_favourites(play):
    hits, copies = play(synthetic(0, 600, skew=0))
    assert hits.mean() == pytest.approx(SHARE, abs=0.02)
    assert copies[200:].mean() < 0.01


class Recorder(Backend):
    def __init__(self):
        self.layers = []

    def prepare(self, op):
        if op.kind != "route":
            return None
        self.layers.append(chosen := [])

        def kernel(step):
            step.run_on_cpu()
            chosen.append(step.out[:, : op.width // 2].astype(int))

        return kernel


def test_on_granite_s_routing_it_is_as_good_as_the_best_fixed_choice(play, request, slow):
    if not slow:
        pytest.skip("runs with --slow")
    granite_path = request.getfixturevalue("granite_path")
    with strata.Model(granite_path, device=(recorder := Recorder()), context=1024) as model:
        for text in kl.texts("granite").values():
            model.logits(text.ids[:300].tolist())
    trace = np.hstack(
        [np.vstack(rows) + 32 * layer for layer, rows in enumerate(filter(None, recorder.layers))]
    )
    hits, copies = play(trace)
    print(f"{hits.mean():.1%} hits against {best_fixed_hits(trace):.1%}, and {copies.mean():.2%} copies")
    assert hits.mean() > 0.97 * best_fixed_hits(trace)
    assert copies.mean() < 0.05
