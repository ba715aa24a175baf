"""A GPU picks the same tokens as the host does from the same logits."""

import numpy as np
import pytest

from strata._binding.engine import Device, Engine, Work
from strata._binding.program import Program, Weight

VOCABULARY = 9001  # wider than a shortlist, and not a whole number of anything
RNG = np.random.default_rng(0)
# A row of logits for each token that is fed: peaked, flat, and full of ties.
LOGITS = np.float32(
    [4 * RNG.normal(size=VOCABULARY), RNG.normal(size=VOCABULARY) / 10, RNG.integers(0, 3, VOCABULARY)]
)


class Masker:
    finished = False

    def __init__(self, share):
        allowed = np.random.default_rng(1).random(-(-VOCABULARY // 32) * 32) < share
        self.words = np.packbits(allowed, bitorder="little").view(np.uint32)

    def mask(self):
        return self.words

    def advance(self, token):
        pass


CASES = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-k": {"temperature": 1, "top_k": 40, "top_p": 0.9},
    "wide top-k": {"temperature": 2, "top_k": 5000, "top_p": 0.5},
    "top-p": {"temperature": 1, "top_p": 0.3},
    "min-p": {"temperature": 1.5, "min_p": 0.05},
    "penalties": {
        "temperature": 1,
        "presence_penalty": -3,
        "frequency_penalty": 1,
        "repetition_penalty": 0.5,
    },
    "bias": {"temperature": 1, "top_k": 3, "bias": {9000: 30, 7: -np.inf}, "logprobs": 20},
    "mask": {"temperature": 1, "top_k": 20, "masker": Masker(0.001), "logprobs": 2},
}


def picks(devices, options, seeds):
    program = Program(epsilon=1e-6, kv="f16")
    program.gather(program.embed(Weight.constant(LOGITS)))
    engine = Engine(program, context=64, threads=1, max_rows=64, devices=devices)
    samplers = [engine.sampler(max_tokens=9, seed=seed, **options) for seed in range(seeds)]
    sequences = [engine.sequence() for _ in samplers]
    for token in np.arange(len(LOGITS), dtype=np.int32)[:, None]:
        engine.step(
            [Work(*each, decode=True) for each in zip(sequences, [token] * seeds, samplers, strict=True)]
        )
    engine.close()
    return [sampler.read(0)[0] for sampler in samplers]


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpu").device
    return Device(str(request.getfixturevalue("build_shim")("RDNA3")))


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_picks_as_the_host_does(device, case):
    seeds = 40 if device.source in ("cuda", "hip") else 2
    assert picks([device], CASES[case], seeds) == picks([], CASES[case], seeds)


@pytest.mark.parametrize("case", ["temperature", "top-k", "wide top-k", "top-p", "min-p"])
def test_the_host_picks_as_sorting_would(case):
    options = CASES[case]

    def mix(x):
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    for seed, tokens in enumerate(picks([], options, 40)):
        for position, (token, logits) in enumerate(zip(tokens, np.float64(LOGITS), strict=True), 1):
            order = np.argsort(-logits, kind="stable")[: options.get("top_k")]
            weights = np.exp((logits[order] - logits.max()) / options["temperature"])
            kept = np.cumsum(weights) - weights < options.get("top_p", 2) * weights.sum()
            kept &= weights >= options.get("min_p", 0)
            key = mix(mix(np.uint64([seed])) + np.uint64(position))
            uniform = (
                mix(key + np.uint64(order + 1) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(11)
            ) / 2**53
            assert token.id == order[np.argmin(np.where(kept, -np.log1p(-uniform) / weights, np.inf))]
