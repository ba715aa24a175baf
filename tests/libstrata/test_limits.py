"""The default threads and memory, on machines that the tests describe in a folder."""

import os
import subprocess
import sys

import pytest
from helpers import TESTS
from helpers.native import run, tool

CPUS = sorted(os.sched_getaffinity(0))
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
LIMIT = 200 << 20
VERSION_1 = "5:memory:/job\n4:cpuset:/other\n3:cpu,cpuacct:/job\n"

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="one core leaves nothing to limit")


@pytest.fixture(scope="module")
def reroot(tmp_path_factory):
    library = tmp_path_factory.mktemp("reroot") / "reroot.so"
    run(tool("cc"), "-shared", "-fPIC", TESTS / "native" / "reroot.c", "-o", library, "-ldl")
    return library


@pytest.fixture
def on_machine(reroot, tmp_path):
    """Gives what a script prints in the cgroups `groups`. `files` are named from /sys/fs/cgroup."""

    def on_machine(groups, files, script="from strata._binding.engine import machine; print(*machine()[:2])"):
        for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        environment = os.environ | {"LD_PRELOAD": str(reroot)}
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
        return tuple(map(int, printed.split()))

    return on_machine


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, (len(CPUS), MEMORY)),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": LIMIT}, (1, LIMIT)),
        (
            "0::/a/b",
            {"a/cpu.max": "5000 100000", "a/b/cpu.max": "400000 100000"}
            | {"a/memory.max": LIMIT, "a/b/memory.max": 2 * LIMIT, "c/memory.max": 1},
            (1, LIMIT),
        ),
        (
            VERSION_1,
            {"cpu/job/cpu.cfs_quota_us": 50000, "cpu/job/cpu.cfs_period_us": 50000}
            | {"memory/job/memory.limit_in_bytes": LIMIT},
            (1, LIMIT),
        ),
        (
            VERSION_1,
            {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 50000}
            | {"cpu/other/cpu.cfs_quota_us": 50000, "cpu/other/cpu.cfs_period_us": 50000}
            | {"memory/job/memory.limit_in_bytes": 2**63 - 4096},
            (len(CPUS), MEMORY),
        ),
        (
            "0::/",
            {f"../../devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": "0-1023" for cpu in CPUS},
            (1, MEMORY),
        ),
    ],
    ids=[
        "no limit",
        "a container",
        "a parent's limit",
        "version 1",
        "version 1, no limit",
        "one core's threads",
    ],
)
def test_threads_and_memory_follow_the_limits(on_machine, groups, files, expected):
    assert on_machine(groups, files) == expected


def test_a_model_plans_within_its_cgroup(on_machine, mini_path):
    script = f"""
import strata
for ram in None, "20MiB", "1GiB":
    with strata.Model({str(mini_path)!r}, device="cpu", ram=ram) as model:
        print(model._runtime.engine.threads, model._runtime.engine.state_limit)
"""
    found = on_machine("0::/", {"cpu.max": "100000 100000", "memory.max": 20 << 20}, script)
    assert found[::2] == (1, 1, 1)
    assert found[1] == found[3] < found[5]
