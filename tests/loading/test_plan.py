"""Plans for a GPU, on the fake device."""

import pytest
from helpers.fake_device import FakeDevice

import strata
from strata._binding.engine import Device, machine
from strata._loading import loader

MIB = 1 << 20


def plan(path, *sizes, **options):
    return strata.plan(path, device=[Device(FakeDevice(size * MIB)) for size in sizes], mtp=None, **options)


def totals(found):
    return {place: sum(parts.values()) for place, parts in found.memory.items()}


@pytest.mark.parametrize("sizes", [(32,), (48,), (64,), (1024,), (32, 48)])
@pytest.mark.parametrize("ram", ["64MiB", "4GiB"])
def test_every_weight_has_a_place_within_the_budgets(mini_path, sizes, ram):
    found, whole = (
        plan(mini_path, *sizes, ram=ram),
        strata.plan(mini_path, device="cpu", mtp=None).memory["RAM"],
    )
    assert all(totals(found)[place] <= budget for place, budget in found.budgets.items())
    for part in ("dense", "experts"):
        assert sum(parts[part] for parts in found.memory.values()) >= whole[part]


def test_a_model_s_plan_is_the_one_that_was_foretold(mini_path):
    with strata.Model(mini_path, device=Device(FakeDevice(32 * MIB)), mtp=None, ram="1GiB") as model:
        assert model.plan.memory == plan(mini_path, 32, ram="1GiB").memory


def test_a_gpu_too_small_for_the_dense_weights_is_refused_with_the_numbers(mini_path):
    with pytest.raises(
        strata.OutOfMemoryError, match=r"has 2\.0 MiB to use, and needs .* more.*Raise `vram`"
    ):
        plan(mini_path, 2)


def test_a_context_that_fits_nowhere_is_refused_with_what_would(mini_path):
    with pytest.raises(strata.OutOfMemoryError, match=r"is [\d,]+ tokens: lower `context`, or raise `vram`"):
        plan(mini_path, 32, ram="64MiB", context=1_000_000)


@pytest.mark.parametrize("commit", [96 * MIB, 256 * MIB, 4096 * MIB])
@pytest.mark.parametrize("sizes", [(), (1024,), (32, 48)])
def test_all_that_windows_charges_is_within_its_commit_limit(mini_path, monkeypatch, sizes, commit):
    """That is all video memory, and all of RAM but the mapped weights."""
    monkeypatch.setattr(loader, "machine", lambda: machine()._replace(free_commit=commit))
    found = plan(mini_path, *sizes) if sizes else strata.plan(mini_path, device="cpu", mtp=None)
    video = sum(budget for place, budget in found.budgets.items() if place != "RAM")
    assert video + found.memory["RAM"]["state"] + found.memory["RAM"]["buffers"] <= commit
    assert ("a larger page file helps" in str(found)) == (video < sum(sizes) * MIB)


@pytest.mark.parametrize("pinnable", [0, 4 * MIB])
def test_the_plan_says_if_the_experts_cannot_be_pinned(mini_path, monkeypatch, pinnable):
    describe = Device.describe
    monkeypatch.setattr(Device, "describe", lambda self: describe(self)._replace(pinnable=pinnable))
    found = plan(mini_path, 32, ram="1GiB")
    assert ("cannot hold the experts" in str(found)) == bool(pinnable)
    assert (found.memory["RAM"]["state"] + found.memory["RAM"]["buffers"] <= 4 * MIB) == bool(pinnable)
