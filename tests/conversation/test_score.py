"""`Model.score`, `clear_cache`, and the counters in `stats`."""

import tracemalloc

import numpy as np
import pytest
from helpers.scripted import MINI_VOCABULARY, log_softmax, prose

import strata


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1, repeatable=True) as model:
        yield model


def test_scores_are_those_of_the_logits(model):
    ids = model.tokenize(prose(model, 200))
    expected = log_softmax(model.logits(ids[:-1]))[49:]
    scores = model.score(ids[:50], ids[50:], top=3)
    assert [score.token for score in scores] == ids[50:]
    for score, row in zip(scores, expected, strict=True):
        assert score.logprob == pytest.approx(row[score.token], abs=1e-4)
        assert list(score.top.values()) == pytest.approx(np.sort(row)[::-1][:3], abs=1e-4)
        assert list(score.top.values()) == pytest.approx(row[list(score.top)], abs=1e-4)


def test_text_is_scored_as_its_tokens(model):
    ending = " blue.<|im_end|>"
    assert model.score("It is", ending) == model.score(
        model.tokenize("It is"), model.tokenize(ending, special=True)
    )
    assert model.score("It is", "") == model.score("It is", []) == []


def test_it_never_holds_all_the_logits(model):
    ids = model.tokenize(prose(model, 1000))
    tracemalloc.start()
    try:
        model.score(ids[:1], ids[1:], top=20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(ids) * MINI_VOCABULARY * 4 / 2


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"prompt": []}, ValueError),
        ({"continuation": [MINI_VOCABULARY]}, ValueError),
        ({"continuation": [1.5]}, TypeError),
        ({"continuation": "\ud800"}, ValueError),
        ({"top": 21}, ValueError),
        ({"timeout": 0}, TimeoutError),
    ],
)
def test_bad_requests_are_refused_and_counted(model, arguments, error):
    before = model.stats.failed_requests
    with pytest.raises(error):
        model.score(**{"prompt": "It is", "continuation": " blue"} | arguments)
    assert model.stats.failed_requests == before + 1


def test_requests_and_their_tokens_are_counted(mini_path):
    with strata.Model(mini_path, threads=1, context=64) as model:
        reply = model.generate("The", max_tokens=5, seed=0)
        model.score("The", " sky")
        with model.stream("The"):
            pass
        with pytest.raises(strata.ContextOverflowError):
            model.generate([1] * 100)
        with pytest.raises(strata.ContextOverflowError):
            model.score([1] * 40, [1] * 40)
        stats = model.stats
    assert (stats.generated_tokens, stats.finished_requests, stats.failed_requests) == (
        len(reply.tokens),
        3,
        2,
    )


def test_a_cleared_cache_serves_nothing_from_memory_or_disk(mini_path, tmp_path):
    def ask():
        return model.session(system=prose(model, 200)).chat("Hi", max_tokens=1).usage.cached_tokens

    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        ask()
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        assert ask() > 0
        model.clear_cache()
        assert (model.stats.state_bytes, list(tmp_path.rglob("*.prefix"))) == (0, [])
        assert ask() == 0
