"""Other processors, under qemu: each must pick its build, meet no illegal instruction, and match NumPy."""

import os
import platform
import sys
from itertools import islice

import numpy as np
import pytest
from helpers import ROOT
from helpers.native import build, run, tool
from helpers.programs import in_file
from helpers.systems import linux_only

from strata._binding.engine import CompiledProgram
from strata._binding.native import DIRECTORY, ffi, lib
from strata._devices.conformance.cases import cases

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")

CASES = cases()
STEPS = 4  # emulation is slow, and these hold every kind of row
PROCESSORS = {
    "Haswell": ("x86_64", "avx2"),
    "Nehalem": ("x86_64", "portable"),
    "neoverse-n1": ("aarch64", "neon"),
    "cortex-a53": ("aarch64", "portable"),
}

pytestmark = linux_only("qemu runs only programs for Linux")


def words(*values):
    return np.uint32(values).tobytes()


def serialise(case, folder):
    """Writes the two files that native/replay.c reads, and returns how many rows they hold."""
    program = in_file(case.program(), folder / "weights")
    compiled, steps = CompiledProgram(program), list(islice(case.steps(), STEPS))
    script = [
        words(len(compiled.widths), len(compiled.ops), STEPS, *compiled.widths),
        ffi.buffer(compiled.ops),
    ]
    for step in steps:
        script.append(words(len(step)))
        for rows, tokens in step:
            tentative = rows.keep is not None
            flags = rows.decode * lib.STRATA_DECODE + tentative * lib.STRATA_TENTATIVE
            script.append(
                words(rows.sequence, rows.count, flags, tentative and rows.count - rows.keep, *tokens)
            )
    (folder / "script").write_bytes(b"".join(script))
    return sum(rows.count for step in steps for rows, _ in step)


@pytest.fixture(scope="module")
def x86_64(tmp_path_factory):
    """The emulator's command, and the folder with the programs."""
    emulator, folder = [tool("qemu-x86_64")], tmp_path_factory.mktemp("x86_64")
    for name in ("abi", "replay"):
        build(name, DIRECTORY, folder)
    return emulator, folder


@pytest.fixture(scope="module")
def aarch64(tmp_path_factory):
    emulator, folder = (
        [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"],
        tmp_path_factory.mktemp("aarch64"),
    )
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": tool("aarch64-linux-gnu-g++"),
        "Python_EXECUTABLE": sys.executable,
        "STRATA_WERROR": "ON",
    }
    cmake, source = (sys.executable, "-m", "cmake"), ROOT / "libstrata"
    run(
        *cmake, "-S", source, "-B", folder / "build", *(f"-D{key}={value}" for key, value in settings.items())
    )
    run(*cmake, "--build", folder / "build", "--parallel", len(os.sched_getaffinity(0)))
    run(*cmake, "--install", folder / "build", "--prefix", folder)
    for name in ("abi", "replay"):
        build(name, folder / "_strata_native", folder, "aarch64-linux-gnu-gcc")
    return emulator, folder


@pytest.fixture(scope="module", params=CASES)
def script(request, tmp_path_factory, slow):
    if (request.param_index % 3 or "576" in request.param) and not slow:
        pytest.skip("every third case runs without --slow, and none with the widest heads")
    case, folder = CASES[request.param], tmp_path_factory.mktemp("case")
    return case, folder, case.expected()[: serialise(case, folder)]


@pytest.fixture(params=PROCESSORS)
def processor(request, slow):
    """A function that runs a program on it, and the build that suits it."""
    family, suitable = PROCESSORS[request.param]
    if family == "aarch64" and not slow:
        pytest.skip("the cross build takes minutes, so it runs only with --slow")
    emulator, folder = request.getfixturevalue(family)
    return lambda name, *arguments: run(*emulator, "-cpu", request.param, folder / name, *arguments), suitable


def test_the_c_program(processor):
    execute, _ = processor
    assert [line for line in execute("abi").splitlines() if not line.startswith("qemu-")] == []


def test_the_kernels(processor, script, tmp_path):
    (execute, suitable), (case, folder, expected) = processor, script
    assert (
        execute("replay", folder / "script", folder / "weights", tmp_path / "logits").split()[0] == suitable
    )
    found = np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape)
    assert case.error(found, expected) <= case.tolerance
