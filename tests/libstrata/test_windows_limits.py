"""Threads and memory within Windows' limits, on machines that native/windows_machine.cpp describes."""

import ctypes
import os
from contextlib import ExitStack

import pytest
from helpers import TESTS, imports, kl, shim
from helpers.fake_device import holding
from helpers.native import run, tool
from helpers.systems import windows_only

import strata
from strata._binding.engine import Device, Pinning, machine
from strata._binding.native import ENGINE_LIBRARY

pytestmark = windows_only

MIB, GIB = 1 << 20, 1 << 30
TEXT = kl.texts("mini")["medium"].first(12)
USUAL = {"ram": 32 * GIB, "commit": 64 * GIB, "fast_cores": 4, "nodes": 1}
OTHERS = "job_memory job_rate slow_cores allowed_cpus video_budget video_used pin_budget displays"
MEMORY_FUNCTIONS = ["GlobalMemoryStatusEx", "QueryInformationJobObject"]
CPU_FUNCTIONS = [
    "GetLogicalProcessorInformationEx",
    "GetActiveProcessorCount",
    "GetProcessAffinityMask",
    "SetThreadGroupAffinity",
]


class Machine:
    def __init__(self, library, stack):
        self._library, self._stack = library, stack

    def __getitem__(self, name):
        return ctypes.c_uint64.in_dll(self._library, name)

    def has(self, **numbers):
        for name, number in numbers.items():
            self[name].value = number

    def show_to(self, library, functions):
        for name in functions:
            mock = ctypes.cast(self._library[f"mock_{name}"], ctypes.c_void_p)
            self._stack.enter_context(imports.replaced(library, name, mock.value))


@pytest.fixture(scope="module")
def mock_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("machine") / "dxgi.dll"
    run(tool("c++"), "-std=c++20", "-shared", TESTS / "native/windows_machine.cpp", "-o", path)
    return ctypes.CDLL(str(path))


@pytest.fixture
def windows(mock_library):
    with ExitStack() as stack:
        described = Machine(mock_library, stack)
        described.has(**USUAL, placed_threads=0, placed_on=0)
        described.show_to(ENGINE_LIBRARY, MEMORY_FUNCTIONS + CPU_FUNCTIONS)
        yield described
        described.has(**dict.fromkeys(OTHERS.split(), 0))


@pytest.fixture
def gpu(windows, build_shim):
    """The stand-in runtime's Radeon, which says that all of its 8 GiB are free."""
    with shim.Runtime(build_shim("RDNA3")) as runtime:
        windows.show_to(runtime.path, MEMORY_FUNCTIONS)
        yield Device(runtime.path)


def test_the_real_machine_is_described():
    found = machine()
    assert 1 <= found.threads <= os.cpu_count()
    assert 0 < found.free_memory <= found.memory
    assert found.free_commit > 0


@pytest.mark.parametrize(
    ("numbers", "threads", "placed", "cpus"),
    [
        ({}, 4, 0, 0),
        ({"slow_cores": 8}, 4, 3, 0xFF),
        ({"slow_cores": 8, "allowed_cpus": 0x700}, 3, 0, 0),
        ({"allowed_cpus": 0b111}, 2, 0, 0),
        ({"nodes": 2}, 4, 3, 0xFF),
        ({"job_rate": 3000}, 2, 0, 0),
    ],
    ids=["SMT", "efficiency cores", "only those", "affinity", "two sockets", "a job's cap"],
)
def test_threads_go_where_they_are_fastest(windows, mini_path, numbers, threads, placed, cpus):
    windows.has(**numbers)
    with strata.Model(mini_path, device="cpu", mtp=None) as model:
        assert model.plan.threads == threads
    assert (windows["placed_threads"].value, windows["placed_on"].value) == (placed, cpus)


def test_memory_is_within_a_job_s_limit(windows):
    windows.has(job_memory=8 * GIB)
    found = machine()
    assert found.memory == found.free_memory == 8 * GIB
    assert 0 < found.free_commit < 8 * GIB


def test_state_on_the_cpu_is_within_the_commit_limit(windows, mini_path):
    windows.has(commit=64 * MIB)
    with pytest.raises(strata.OutOfMemoryError, match="larger page file"):
        strata.plan(mini_path, device="cpu", context=1_000_000)


@pytest.mark.parametrize(("displays", "left_free"), [(0, 256), (1, 256 + 1024)])
def test_a_gpu_gets_the_budget_that_windows_grants(windows, gpu, displays, left_free):
    windows.has(video_budget=6 * GIB, video_used=GIB, displays=displays)
    assert gpu.describe().available == 5 * GIB - left_free * MIB


def test_video_memory_is_within_the_commit_limit(windows, gpu, mini_path):
    windows.has(video_budget=8 * GIB, commit=4 * GIB)
    assert gpu.describe().available < 4 * GIB
    with strata.Model(mini_path, device=gpu, kv="f16", context=64, mtp=None) as model:
        assert min(model.plan.budgets.values()) < 2.25 * GIB
        assert "a larger page file helps" in str(model.plan)
        assert kl.prompt_kl(model, [TEXT]) < kl.CPU_LIMITS["mini"]


def test_steps_fit_the_memory_that_may_be_pinned(windows, gpu, mini_path):
    def buffers():
        return strata.plan(mini_path, device=gpu, context=16384, mtp=None).memory["RAM"]["buffers"]

    uncapped = buffers()
    windows.has(pin_budget=uncapped // 2)
    assert buffers() <= uncapped // 2


@pytest.mark.parametrize(("budget", "pinning"), [(GIB, Pinning.AS_COPY), (4 * MIB, Pinning.IN_PART)])
def test_experts_are_pinned_only_within_the_budget(windows, gpu, mini_path, budget, pinning):
    windows.has(pin_budget=budget)
    with strata.Model(mini_path, device=holding(gpu, 0.35), kv="f16", context=64, mtp=None) as model:
        assert model._runtime.engine.pinning == pinning
        assert kl.prompt_kl(model, [TEXT]) < kl.CPU_LIMITS["mini"]


def test_nothing_is_pinned_past_the_budget(windows, gpu, mini_path):
    """The runtime would still give memory, which Windows would page."""
    windows.has(pin_budget=MIB)
    with pytest.raises(strata.OutOfMemoryError, match="host memory"):
        kl.open_engine(mini_path, devices=[gpu], context=64)
