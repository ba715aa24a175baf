"""The default threads and memory, and where they go, on machines that the tests describe in a folder."""

import os

import pytest
from helpers.machines import build_preload, numbers_printed, write_files
from helpers.systems import WINDOWS

if WINDOWS:
    pytest.skip("these machines are Linux's, and test_windows_limits.py has others", allow_module_level=True)

CPUS = sorted(os.sched_getaffinity(0))
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
LIMIT = 200 << 20
VERSION_1 = "5:memory:/job\n4:cpuset:/other\n3:cpu,cpuacct:/job\n"

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="one core leaves nothing to limit")


@pytest.fixture(scope="module")
def reroot(tmp_path_factory):
    return build_preload("reroot", tmp_path_factory.mktemp("reroot"))


@pytest.fixture
def on_machine(reroot, tmp_path):
    """Gives what a script prints in the cgroups `groups`. `files` are named from /sys/fs/cgroup."""

    def on_machine(groups, files, script="from strata._binding.engine import machine; print(*machine()[:2])"):
        write_files(tmp_path / "sys/fs/cgroup", {"../../../proc/self/cgroup": groups, **files})
        return numbers_printed(script, reroot, tmp_path)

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


def host(cpus, siblings=lambda cpu: cpu, nodes=(), files=None):
    """The files of a machine, named from its root. `nodes` has the list of CPUs of each."""
    found = {f"cpu/cpu{cpu}/topology/thread_siblings_list": siblings(cpu) for cpu in range(cpus)}
    found |= {f"node/node{node}/cpulist": listed for node, listed in enumerate(nodes)}
    found |= {"node/online": f"0-{len(nodes) - 1}" if nodes else 0}
    return (
        {f"sys/devices/system/{name}": text for name, text in found.items()} | {"cpus": cpus} | (files or {})
    )


def pairs_below(end):
    return lambda cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < end else cpu


HYBRID = host(16, pairs_below(8), ["0-15"], {"sys/devices/cpu_atom/cpus": "8-15"})
ONLY_ATOMS = host(4, files={"sys/devices/cpu_atom/cpus": "0-3"})
CAPACITIES = {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": c for n, c in enumerate([400] * 4 + [870, 1024])}
TWO_SOCKETS = host(12, lambda cpu: f"{cpu % 6},{cpu % 6 + 6}", ["0-2,6-8", "3-5,9-11", ""])
FIRST, SECOND = 0b000111000111, 0b111000111000


@pytest.mark.parametrize(
    ("files", "asked", "threads", "cpus", "nodes"),
    [
        (host(8, pairs_below(8), ["0-7"]), None, 4, [], []),
        (HYBRID, None, 4, [0xFF] * 3, []),
        (HYBRID, 12, 12, [], []),
        (ONLY_ATOMS, None, 4, [], []),
        (host(6, files=CAPACITIES), None, 2, [0b110000], []),
        (TWO_SOCKETS, None, 6, [FIRST] * 2 + [SECOND] * 3, [0b11, 0]),
        (TWO_SOCKETS, 2, 2, [SECOND], [0b11, 0]),
        (TWO_SOCKETS | {"cpus": 3}, None, 3, [], []),
        (TWO_SOCKETS | {"policy": 2}, 2, 2, [SECOND], []),
    ],
    ids=[
        "SMT",
        "Intel's efficiency cores",
        "more threads than performance cores",
        "only efficiency cores",
        "Arm's little cores",
        "two sockets",
        "few threads on two sockets",
        "bound to one socket",
        "the user's own memory policy",
    ],
)
def test_threads_and_memory_go_where_they_are_fastest(
    reroot, tmp_path, mini_path, files, asked, threads, cpus, nodes
):
    """The first thread is the caller's, and is left alone. So is its memory policy, after the opening."""
    write_files(tmp_path, files | {"placements": ""})
    script = f"""
import strata
with strata.Model({str(mini_path)!r}, device="cpu", threads={asked}, mtp=None) as model:
    print(model.plan.threads)
"""
    assert numbers_printed(script, reroot, tmp_path) == (threads,)
    placements = [line.split() for line in (tmp_path / "placements").read_text().splitlines() if line]
    assert sorted(int(mask) for kind, mask in placements if kind == "cpus") == cpus
    assert [int(mask) for kind, mask in placements if kind == "nodes"] == nodes
