"""Backends written in Python, as `strata.Model` takes them."""

from collections import Counter
from traceback import walk_tb

import pytest
from helpers import kl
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
    assert model.plan.ops == {
        "Partial": {kind: offered[kind] for kind in kinds},
        "cpu": {kind: count for kind, count in offered.items() if kind not in kinds},
    }
    assert "Ops on Partial: " in str(model.plan)


class Forwarding(Backend):
    def __init__(self):
        self.steps = []

    def prepare(self, op):
        return lambda step: (self.steps.append(step), step.run_on_cpu())


def test_handing_every_op_back_is_the_cpu_backend(mini_path):
    def run(device):
        with strata.Model(mini_path, device=device) as model:
            decoder = strata.SpeculativeDecoder("mtp", drafts=3)
            reply = model.generate(TEXT.ids[:70], max_tokens=40, logprobs=2, seed=1, decoder=decoder)
            return reply.logprobs, model.plan.ops["cpu"]

    (found, left), (expected, _) = run(backend := Forwarding()), run("cpu")
    assert (found, left) == (expected, {})
    for late in (backend.steps[0].run_on_cpu, lambda: backend.steps[0].spans[0]):
        with pytest.raises(strata.BackendError, match="only until its kernel returns"):
            late()


def test_a_kernel_must_be_a_function(mini_path):
    class Confused(Backend):
        def prepare(self, op):
            return True

    with pytest.raises(strata.BackendError, match="a function or None, not bool"):
        strata.Model(mini_path, device=Confused())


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
        frames = [frame for frame, _ in walk_tb(fault.__traceback__)]
        assert "kernel" in [frame.f_code.co_name for frame in frames]
        assert not any("step" in frame.f_locals for frame in frames)  # its memory will go with the Model
        with strata.Model(mini_path, device=Partial({"gated_delta"})) as sound:
            assert reply(model) == reply(sound)


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("abacus:0", "no backend for the device 'abacus:0'"),
        ("cpu:z80", "it can run: "),
        (["numpy", "cpu:z80"], "it can run: "),
    ],
)
def test_an_unknown_device_is_named(mini_path, device, cause):
    with pytest.raises(strata.BackendError, match=cause):
        strata.Model(mini_path, device=device)
