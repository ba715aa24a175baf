"""Backends written in Python, as `strata.Model` takes them."""

from collections import Counter

import kl
import pytest
from numpy.testing import assert_array_equal

import strata
from strata.backends import Backend, NumpyBackend

TEXT = kl.texts("mini")["small"]


class Partial(Backend):
    """Takes the ops of some kinds, and calls `before` ahead of each."""

    def __init__(self, kinds, before=lambda: None):
        self.kinds, self.before = kinds, before
        self.offered, self.ran = Counter(), Counter()

    def prepare(self, op):
        self.offered[op.kind] += 1
        compute = NumpyBackend().prepare(op)

        def kernel(step):
            self.before()
            self.ran[op.kind] += 1
            compute(step)

        return kernel if op.kind in self.kinds else None


@pytest.mark.parametrize(
    "kinds", [{"norm"}, {"attend", "convolve", "route"}, {"select", "gated_delta", "experts", "gather"}]
)
def test_declined_ops_run_on_the_cpu(mini_path, kinds):
    backend = Partial(kinds)
    with strata.Model(mini_path, device=backend, kv="f16") as model:
        offered = backend.offered.copy()
        assert kl.prompt_kl(model, [TEXT]) < kl.CPU_LIMITS["mini"]
        assert len(model.generate("def", max_tokens=3, temperature=0).tokens) == 3
    assert set(backend.ran) == kinds
    assert backend.offered == offered


def test_declining_everything_is_the_cpu_backend(mini_path):
    with strata.Model(mini_path, device=Partial(())) as model, strata.Model(mini_path, device="cpu") as cpu:
        assert_array_equal(model.logits(TEXT.ids), cpu.logits(TEXT.ids))


def test_an_exception_at_load_is_the_cause_of_a_backend_error(mini_path):
    class Broken(Backend):
        def prepare(self, op):
            raise LookupError("no driver")

    with pytest.raises(strata.BackendError, match="no driver") as caught:
        strata.Model(mini_path, device=Broken())
    assert isinstance(caught.value.__cause__, LookupError)


@pytest.mark.parametrize("calls_before", [0, 2, 10], ids=["first layer", "later layer", "while decoding"])
def test_an_exception_in_a_kernel_fails_one_request(mini_path, calls_before):
    fault = ZeroDivisionError("a bad kernel")
    script = iter([None] * calls_before + [fault])

    def before():
        if error := next(script, None):
            raise error

    def reply(model):
        return model.generate(TEXT.ids[:20], max_tokens=8, temperature=0).tokens

    with strata.Model(mini_path, device=Partial({"gated_delta"}, before)) as model:
        with pytest.raises(strata.BackendError, match="a bad kernel") as caught:
            reply(model)
        assert caught.value.__cause__ is fault
        with strata.Model(mini_path, device=Partial({"gated_delta"})) as sound:
            assert reply(model) == reply(sound)


@pytest.mark.parametrize(
    ("device", "cause"), [("abacus:0", "no backend for the device 'abacus:0'"), ("cpu:z80", "it can run: ")]
)
def test_an_unknown_device_is_named(mini_path, device, cause):
    with pytest.raises(strata.BackendError, match=cause):
        strata.Model(mini_path, device=device)
