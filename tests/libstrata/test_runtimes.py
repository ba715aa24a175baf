"""Offload on the stand-in runtime of native/simt, which makes the trouble that AMD's and NVIDIA's do."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import kl, shim
from helpers.fake_device import EXPERT_BYTES, holding
from helpers.machines import build_preload, numbers_printed, write_files
from helpers.shim import AS_AMD, AS_HOPPER
from helpers.systems import linux_only

import strata
from strata._binding.engine import Device, Pinning

TEXT = kl.texts("mini")["medium"].first(15)
GIB = 1 << 30


@pytest.fixture
def runtime(build_shim):
    with shim.Runtime(build_shim("RDNA3")) as runtime:
        yield runtime


@pytest.fixture
def open_engine(runtime, mini_path):
    def open_engine(gpu, resident=0.35, options="", **arguments):
        devices = [holding(Device(runtime.path, gpu, options=options), resident)]
        arguments = {"context": 64, "max_rows": 16, "max_outputs": 16} | arguments
        return kl.open_engine(mini_path, devices=devices, **arguments)

    return open_engine


def check_results(engine):
    """A prompt that is streamed, and then rows that go through the mailbox."""
    sequence = engine.sequence()
    logits = [kl.feed(engine, sequence, TEXT.ids[:12])]
    logits += [kl.feed(engine, sequence, token, decode=True) for token in TEXT.ids[12:, None]]
    assert TEXT.kl(np.vstack(logits)).mean() < kl.CPU_LIMITS["mini"]


@pytest.mark.parametrize(
    ("ram", "pinning"), [(0, Pinning.AS_COPY), (20 * EXPERT_BYTES, Pinning.IN_PART), (1, Pinning.NONE)]
)
def test_a_radeon_s_copies_hold_up_no_kernel(runtime, open_engine, ram, pinning):
    with open_engine(AS_AMD, expert_ram=ram) as engine:
        check_results(engine)
        assert engine.pinning == pinning
        assert engine.describe().cpu_routes
    assert runtime.observed(shim.HARDWARE_QUEUES) == 2
    assert runtime.observed(shim.BEHIND_COPIES) == runtime.observed(shim.STAGED_TRANSFERS) == 0


def test_the_misses_of_several_rows_are_dealt_out_to_the_link_and_the_cpu(open_engine):
    with open_engine(AS_HOPPER, resident=0) as engine:
        logits = kl.feed(engine, engine.sequence(), TEXT.ids[:6], decode=True)
        stats = engine.describe()
    assert TEXT.first(6).kl(logits).mean() < kl.CPU_LIMITS["mini"]
    # The link's share starts at 11/32. Row by row, that would be one of four, and it is 8 of all 24.
    assert stats.cpu_routes == (24 - 8) * stats.missed_routes // 24 > 0


@pytest.mark.parametrize("faults", [0, shim.READ_ONLY_PINS])
def test_a_large_mailbox_is_pinned_as_the_driver_allows(runtime, open_engine, faults):
    runtime.break_(faults)
    with open_engine(AS_HOPPER, max_rows=1 << 16) as engine:
        check_results(engine)
        assert engine.describe().cpu_routes


def test_a_gpu_that_holds_every_expert_uses_one_hardware_queue(runtime, open_engine):
    """A second one would keep an idle Radeon at full clocks."""
    with open_engine(AS_AMD, resident=1) as engine:
        kl.feed(engine, engine.sequence(), TEXT.ids[:1], decode=True)
    assert runtime.observed(shim.HARDWARE_QUEUES) == 1


@pytest.mark.parametrize(
    ("faults", "pinning", "batches"),
    [
        (0, Pinning.IN_PLACE, True),
        pytest.param(shim.ONE_ADDRESS, Pinning.IN_PLACE, False, marks=linux_only("the stand-in uses mremap")),
        (shim.READ_ONLY_PINS, Pinning.AS_COPY, True),
    ],
    ids=["Linux", "another address, as under WSL2", "no read-only pins"],
)
def test_experts_are_pinned_as_the_driver_allows(runtime, open_engine, faults, pinning, batches):
    runtime.break_(faults)
    with open_engine(AS_HOPPER, repeatable=True) as engine:  # so it reads every missing expert itself
        check_results(engine)
        assert engine.pinning == pinning
    assert bool(runtime.observed(shim.BATCHES)) == batches


@pytest.mark.parametrize("gpu", [AS_AMD, AS_HOPPER])
def test_a_cap_on_pinned_memory_is_told_in_the_plan(runtime, open_engine, mini_path, gpu):
    """The cap holds the experts, but would leave too little for anything else."""
    runtime.cap_pins(150 * EXPERT_BYTES)
    device = holding(Device(runtime.path, gpu), 0.35)
    with strata.Model(mini_path, device=device, kv="f16", context=64) as model:
        assert "would not pin the experts" in str(model.plan)
    with open_engine(gpu) as engine:
        check_results(engine)
        assert engine.pinning == Pinning.REFUSED
    assert runtime.observed(shim.STAGED_TRANSFERS) == 0


def test_a_cap_that_the_driver_does_not_tell_leaves_pinned_memory_for_steps(runtime, open_engine):
    """RAM has room for 60 of the 64 experts, and so would the cap, if nothing else were pinned."""
    runtime.cap_pins(110 * EXPERT_BYTES)
    with open_engine(AS_AMD, resident=0, expert_ram=60 * EXPERT_BYTES) as engine:
        check_results(engine)
        assert engine.pinning == Pinning.IN_PART


@contextmanager
def another_library_freeing(runtime):
    done = threading.Event()

    def free_often():
        while not done.wait(0.001):
            runtime.allocate_and_free()

    (thread := threading.Thread(target=free_often)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_another_library_s_frees_make_no_kernel_wait_in_vain(runtime, open_engine):
    with open_engine(AS_HOPPER, resident=0) as engine, another_library_freeing(runtime):
        check_results(engine)
        assert engine.describe().repeated_steps == 0


def test_no_kernel_waits_for_a_slow_disk_until_a_watchdog_fires(runtime, mini_path, tmp_path):
    preload = build_preload("slow_disk", tmp_path)
    script = f"""
import ctypes
from helpers import kl, shim
from strata._binding.engine import Device

text, runtime = kl.texts("mini")["medium"], shim.Runtime({runtime.path!r})
devices = [Device(runtime.path, expert_limit=1)]
with kl.open_engine({str(mini_path)!r}, devices=devices, expert_ram=1) as engine:
    ctypes.CDLL({str(preload)!r}).delay_next_read(2500)
    logits = kl.feed(engine, engine.sequence(), text.ids[:2], decode=True)
    print(engine.describe().repeated_steps, int(text.kl(logits).mean() < kl.CPU_LIMITS["mini"]))
print(runtime.observed(shim.LONGEST_WAIT_MS))
"""
    repeated_steps, is_right, longest_wait_ms = numbers_printed(script, preload, tmp_path)
    assert (repeated_steps, is_right) == (1, True)
    assert 0 < longest_wait_ms < 2000


def test_a_desktop_keeps_its_memory_and_gets_room_to_grow(runtime, tmp_path):
    """Both GPUs have 8 GiB and a desktop of 2 GiB that the runtime does not count. One has a display."""
    for address, status in (("ffff:0a:00.0", "connected"), ("ffff:0b:00.0", "disconnected")):
        files = {"mem_info_vram_total": 8 * GIB, "mem_info_vram_used": 2 * GIB}
        files |= {"drm/card1/card1-DP-1/status": "disconnected", "drm/card1/card1-DP-2/status": status}
        write_files(tmp_path / "sys/bus/pci/devices" / address, files)
    script = f"""
from strata._binding.engine import Device
for info in (Device({runtime.path!r}, gpu).describe() for gpu in (0, 1)):
    print(*(size >> 20 for size in (info.used, info.for_display, info.available)))
"""
    found = numbers_printed(script, build_preload("reroot", tmp_path), tmp_path)
    assert found == (2048, 1024, 8192 - 2048 - 1024 - 256, 2048, 0, 8192 - 2048 - 256)


def test_the_safest_offload_is_right(runtime, open_engine):
    runtime.break_(shim.PINNED_READS | shim.TRANSFER_QUEUE)
    with open_engine(AS_HOPPER, options="one-queue no-pinning no-waiting") as engine:
        check_results(engine)
        assert engine.describe().repeated_steps == 0
