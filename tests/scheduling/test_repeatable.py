"""A request gives the same bits whatever came before it or runs beside it. A GPU needs `repeatable=True`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from helpers.fake_device import holding
from helpers.scripted import prose

import strata
from strata._binding.engine import Device

OPTIONS = {"max_tokens": 12, "seed": 1, "logprobs": 3, "think": False}


@pytest.fixture(params=["mini", "smollm", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def open_model(request):
    path = request.getfixturevalue("smollm_path" if request.param == "smollm" else "mini_path")
    device = "cpu"
    if request.param == "shim":
        device = holding(
            Device(str(request.getfixturevalue("build_shim")("RDNA3")), options="plain-delta whole-sums"),
            0.35,
        )
    elif request.param == "gpu":
        device = holding(request.getfixturevalue("gpu").device, 0.35)
    return partial(strata.Model, path, device=device, context=512, threads=1, repeatable=device != "cpu")


def test_a_second_turn_equals_the_same_messages_read_cold(open_model):
    with open_model() as model:
        session = model.session(system=prose(model, 70), **OPTIONS)
        session.chat("Hello")
        warm = session.chat("Go on")
    with open_model(threads=2) as model:
        cold = model.chat(session.messages[:-1], decoder=None, **OPTIONS)
    assert warm.usage.cached_tokens > 70
    assert warm.logprobs == cold.logprobs


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_the_cpu_reuses_a_generated_reply_and_still_equals_a_cold_read(mini_path, kv):
    with strata.Model(mini_path, device="cpu", kv=kv) as model:
        options = {"seed": 1, "logprobs": 3, "logit_bias": dict.fromkeys(model.end_tokens, -100)}
        start = model.tokenize(prose(model, 100))
        prompt = [*start, *model.generate(start, max_tokens=200, **options).tokens, 7]
        warm = model.generate(prompt, max_tokens=8, **options)
        model.clear_cache()
        cold = model.generate(prompt, max_tokens=8, **options)
    assert (warm.usage.cached_tokens, cold.usage.cached_tokens) == (pytest.approx(len(prompt), abs=2), 0)
    assert warm.logprobs == cold.logprobs


def test_a_prompt_that_goes_on_from_a_reply_does_not_reuse_its_decoding(open_model):
    options = {"max_tokens": 6, "seed": 1, "logprobs": 3}
    with open_model(repeatable=True) as model, ThreadPoolExecutor(2) as pool:
        start = model.tokenize(prose(model, 30))
        prompt = [*start, *model.generate(start, **options).tokens, 7]
        neighbour = pool.submit(model.generate, start[::-1], **options)
        warm = model.generate(prompt, **options)
        neighbour.result()
    with open_model() as model:
        assert model.generate(prompt, **options).logprobs == warm.logprobs
    assert warm.usage.cached_tokens == len(start)


def test_a_reply_that_loses_its_state_goes_on_as_it_would_have(mini_path):
    options = {"max_tokens": 200, "seed": 1, "logprobs": 1, "decoder": None}
    with strata.Model(mini_path, device="cpu", threads=1, repeatable=True) as model:
        options["logit_bias"] = dict.fromkeys(model.end_tokens, -100)
        expected = model.generate("Hi", **options).logprobs
        scheduler = model._runtime.scheduler
        with model.stream("Hi", **options) as stream:
            next(event for event in stream if not isinstance(event, strata.Progress))
            scheduler.call(lambda _: scheduler._jobs._put_back(*scheduler.running())).result()
            assert list(stream)[-1].reply.logprobs == expected
