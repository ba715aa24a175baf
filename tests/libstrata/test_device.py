"""The engine on a device with memory of its own: placement, transfers, expert offload and failures."""

from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
from helpers import kl
from helpers.fake_device import DeviceError, FakeDevice, holding
from helpers.kl import feed
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import Device, Work
from strata._binding.native import AbortedError

TEXT = kl.texts("mini")["small"]
IDS = TEXT.ids
CONTEXT = 192


@pytest.fixture(scope="module")
def running_on(mini_path):
    @contextmanager
    def running_on(device, resident=1):
        """However the engine ends, it must have kept the contract and given everything back."""
        try:
            with kl.open_engine(
                mini_path,
                context=CONTEXT,
                max_rows=160,
                max_outputs=160,
                devices=[holding(Device(device), resident)],
            ) as e:
                yield e
        finally:
            assert (device.violations, device.counts["close"]) == ([], 1)

    return running_on


@pytest.fixture(scope="module")
def used(running_on):
    """Device memory with no experts: after loading, and after a prompt of 150 tokens."""
    with running_on(device := FakeDevice(), 0) as engine:
        loaded = device.used
        feed(engine, sequence := engine.sequence(), IDS[:150])
        assert len(sequence) == 150
        return {"loaded": loaded, "prompt": device.used}


def mean_kl(engine):
    """Over a prompt in two chunks, the first without logits, and decode rows past the indexer's budget."""
    sequence = engine.sequence()
    engine.step([Work(sequence, IDS[:5])])
    logits = [feed(engine, sequence, IDS[5:150])]
    logits += [feed(engine, sequence, token, decode=True) for token in IDS[150:, None]]
    return TEXT.kl(np.vstack(logits), 5).mean()


def future(engine, sequence):
    return feed(engine, sequence.fork(), IDS[100:106], decode=True)


def failing(name, after=0):
    calls = count()

    def hook(event):
        if event == name and next(calls) == after:
            raise DeviceError("it fell off the bus")

    return hook


@pytest.mark.parametrize("resident", [0, 0.35, 1])
def test_the_host_serves_the_experts_that_do_not_fit(running_on, resident):
    with running_on(device := FakeDevice(), resident) as engine:
        device.counts.clear()
        assert mean_kl(engine) < (kl.NUMPY_LIMIT if resident == 1 else kl.CPU_LIMITS["mini"])
        info = engine.describe()
    assert info.declined_ops == 0
    assert info.resident_experts / info.experts == pytest.approx(resident, abs=0.01)
    assert (info.missed_routes < info.routes, info.missed_routes > 0) == (resident > 0, resident < 1)


@pytest.mark.parametrize("resident", [0, 1])
def test_a_decode_step_is_one_launch_and_one_wait(running_on, resident):
    with running_on(device := FakeDevice(), resident) as engine:
        sequence = engine.sequence()
        for token in IDS[:3, None]:
            device.counts.clear()
            engine.step([Work(sequence, token, engine.sampler(max_tokens=1), decode=True)])
        assert (device.counts["launch"], device.counts["record"]) == (1, 1)


@pytest.mark.parametrize(
    "kinds",
    [
        {"embed", "ngram_embed", "hyper_write"},
        {"attend", "convolve", "gather"},
        {"select", "gated_delta", "route", "add"},
        {"project", "experts"},
    ],
)
def test_declined_ops_run_on_the_cpu_between_transfers(running_on, kinds):
    with running_on(device := FakeDevice(declines=lambda op: op.kind in kinds)) as engine:
        device.counts.clear()
        assert mean_kl(engine) < kl.CPU_LIMITS["mini"]
    assert min(device.counts["to device"], device.counts["to host"]) > device.counts["ngram_embed"]
    assert not kinds & set(device.counts)


def test_misses_are_served_between_declined_ops(running_on):
    with running_on(device := FakeDevice(declines=lambda op: op.kind == "hyper_mix"), 0) as engine:
        assert mean_kl(engine) < kl.CPU_LIMITS["mini"]
    assert device.counts["misses"] > 0


@pytest.mark.parametrize("kinds", [(), ("select", "convolve")], ids=["on the device", "on both sides"])
def test_state_operations(running_on, kinds):
    with running_on(device := FakeDevice(declines=lambda op: op.kind in kinds)) as engine:
        sequence = engine.sequence()
        engine.step([work := Work(sequence, IDS[:140], snapshot_rows=[70])])
        expected = future(engine, sequence)
        assert device.counts["within device"] == 1

        feed(engine, sequence, IDS[:8], decode=True, tentative=True)
        sequence.keep(140)
        assert_array_equal(future(engine, sequence), expected)

        feed(engine, sequence, IDS[140:145], decode=True, tentative=True)
        sequence.keep(143)
        restored = engine.restore(sequence.export())
        for resumed, start in ((work.snapshots[0], 70), (restored, 143)):
            logits = feed(engine, resumed.fork(), IDS[start:][:20])
            assert TEXT.kl(logits, start).mean() < (kl.CPU_LIMITS["mini"] if kinds else kl.NUMPY_LIMIT)
        assert_array_equal(future(engine, restored), future(engine, sequence))


def test_decoding_runs_ahead(running_on):
    with running_on(FakeDevice()) as engine:
        sequence = engine.sequence()
        sampler = engine.sampler(max_tokens=10)
        engine.step([Work(sequence, IDS[:100], sampler)])
        engine.decode([sequence], [sampler])
        assert [token.id for token in sampler.read(0)[0]] == IDS[100:110].tolist()


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.8])
def test_too_little_memory_for_the_model(running_on, used, share):
    device = FakeDevice(int(share * used["loaded"]))
    with pytest.raises(strata.OutOfMemoryError, match="bytes of device memory"), running_on(device):
        pass


def test_too_little_memory_for_one_more_sequence(running_on, used):
    with running_on(FakeDevice(int(1.05 * used["prompt"]))) as engine:
        held = []

        def fill():
            for _ in range(8):
                feed(engine, sequence := engine.sequence(), IDS[:150])
                held.append(sequence)

        with pytest.raises(strata.OutOfMemoryError, match="bytes of device memory"):
            fill()
        assert held
        held.clear()
        second = engine.sequence()
        assert TEXT.kl(feed(engine, second, IDS[:150])).mean() < kl.CPU_LIMITS["mini"]


@pytest.mark.parametrize("where", ["launch", "copy", "within device", "attend", "post", "to host"])
def test_a_failure_in_a_step_changes_nothing(running_on, where):
    with running_on(device := FakeDevice(), 0) as engine:
        sequence = engine.sequence()
        feed(engine, sequence, IDS[:30])
        expected, device.hook = future(engine, sequence), failing(where)
        fork = sequence.fork()
        with pytest.raises(strata.BackendError, match="fell off the bus"):
            feed(engine, fork, IDS[30:33])
        assert device.idle
        assert_array_equal(future(engine, fork), expected)


@pytest.mark.parametrize("where", ["gated_delta", "post"])
def test_an_abort_in_mid_run_changes_nothing(running_on, where):
    with running_on(device := FakeDevice(), 0) as engine:
        expected = feed(engine, engine.sequence(), IDS[:7])
        device.counts.clear()
        device.hook = lambda event: event == where and engine.abort()
        sequence = engine.sequence()
        with pytest.raises(AbortedError):
            feed(engine, sequence, IDS[:2])
        assert (device.counts[where], device.counts["attend"]) == (1, 0)
        device.hook = lambda event: None
        assert_array_equal(feed(engine, sequence, IDS[:7]), expected)


def test_a_failed_step_leaves_no_request_in_the_mailbox(running_on):
    """The next step would serve it while the device writes over its routes."""
    with running_on(device := FakeDevice(), 0) as engine:
        device.hook = failing("post")
        with pytest.raises(strata.BackendError):
            feed(engine, engine.sequence(), IDS[:2])
        assert device.mailbox.served == device.mailbox.posted


@pytest.mark.parametrize(("where", "after"), [("prepare", 0), ("copy", 3), ("to device", 3), ("copy", -9)])
def test_a_failure_at_load_leaves_nothing_behind(running_on, where, after):
    with running_on(sound := FakeDevice()):
        device = FakeDevice()
        device.hook = failing(where, after % sound.counts[where])  # the last copies are the experts'
    with pytest.raises(strata.BackendError, match="fell off the bus"), running_on(device):
        pass


@pytest.mark.parametrize("operation", ["export", "import"])
def test_a_failed_transfer_of_state_leaves_no_copy_queued(running_on, operation):
    """One would use the caller's bytes after the call has returned."""
    with running_on(device := FakeDevice()) as engine:
        sequence = engine.sequence()
        feed(engine, sequence, IDS[:70])
        data, device.hook = sequence.export(), failing("copy", after=1)
        with pytest.raises(strata.BackendError, match="fell off the bus"):
            sequence.export() if operation == "export" else engine.restore(data)
        assert device.idle
