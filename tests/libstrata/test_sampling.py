"""Each sampling option against NumPy, computed from the model's logits."""

import numpy as np
import pytest
from helpers.scripted import log_softmax

import strata

DRAWS = 300


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def prompt(model):
    return model.tokenize("import os\nimport sys\nimport")


def distribution(logits, temperature, top_k=0, top_p=1, min_p=0):
    p = np.exp(log_softmax(logits / temperature))
    order = np.argsort(-p)[: top_k or None]
    order = order[: np.searchsorted(np.cumsum(p[order]) / p[order].sum(), top_p) + 1]
    order = order[p[order] >= min_p * p.max()]
    return np.bincount(order, p[order] / p[order].sum(), len(p))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 1, "top_k": 3},
        {"temperature": 1, "top_p": 0.4},
        {"temperature": 1, "min_p": 0.4},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(model, prompt, options):
    expected = distribution(model.logits(prompt, last=1)[0], **options)
    draws = [model.generate(prompt, max_tokens=1, seed=seed, **options).tokens[0] for seed in range(DRAWS)]
    assert expected[draws].all()
    order = np.argsort(-expected)
    seen = np.bincount(draws, minlength=len(expected)) / DRAWS
    # The Kolmogorov-Smirnov distance, at a significance of 0.001.
    assert np.abs(np.cumsum((seen - expected)[order])).max() < 1.95 / DRAWS**0.5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"presence_penalty": 4},
        {"frequency_penalty": 2},
        {"repetition_penalty": 1.8},
        {"logit_bias": {300: 12, 198: -np.inf}},
        {"presence_penalty": -1, "frequency_penalty": 1.5, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_greedy_tokens_are_the_best_after_penalties(model, prompt, options):
    tokens = model.generate(prompt, max_tokens=30, temperature=0, **options).tokens
    rows = model.logits(prompt + tokens[:-1], last=len(tokens))
    assert not options or (rows.argmax(axis=1) != tokens).any()
    for i, scores in enumerate(rows):
        seen, penalty = prompt + tokens[:i], options.get("repetition_penalty", 1)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        counts = np.bincount(np.array(tokens[:i], int), minlength=len(scores))
        scores -= (
            options.get("presence_penalty", 0) * (counts > 0) + options.get("frequency_penalty", 0) * counts
        )
        for token, bias in options.get("logit_bias", {}).items():
            scores[token] += bias
        assert scores[tokens[i]] > scores.max() - 0.1  # prompt rows and decode rows round differently


def test_logprobs_are_the_models_own(model, prompt):
    expected = log_softmax(model.logits(prompt, last=1)[0])
    reply = model.generate(prompt, max_tokens=5, temperature=2, logit_bias={300: 50}, logprobs=4)
    first = reply.logprobs[0]
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    assert (first.token, first.logprob) == (300, pytest.approx(expected[300], abs=1e-3))
    assert list(first.top) == np.argsort(-expected)[:4].tolist()
    assert list(first.top.values()) == pytest.approx(expected[list(first.top)], abs=1e-3)
    assert model.generate(prompt, max_tokens=1, logprobs=True).logprobs[0].top == {}
    assert model.generate(prompt, max_tokens=1, logprobs=False).logprobs is None


def test_a_seed_repeats_and_no_seed_does_not(model, prompt):
    def tokens(seed):
        return model.generate(prompt, max_tokens=20, temperature=2, seed=seed).tokens

    assert tokens(-7) == tokens(-7) != tokens(8)
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": np.nan}, ValueError, "temperature"),
        ({"top_p": 1.5}, ValueError, "top_p"),
        ({"top_k": 1.5}, TypeError, "top_k"),
        ({"max_tokens": 0}, ValueError, "max_tokens"),
        ({"logprobs": 21}, ValueError, "logprobs"),
        ({"logit_bias": {4096: 1}}, ValueError, "4096"),
        ({"stop": [""]}, ValueError, "stop"),
        ({"regex": "a", "schema": int}, ValueError, "only one"),
        ({"temprature": 1}, TypeError, "did you mean 'temperature'"),
        ({"think": False}, TypeError, "needs messages"),
    ],
)
def test_bad_options_are_named(model, options, error, cause):
    with pytest.raises(error, match=cause):
        model.generate("x", **options)
