"""The GPU backend's own source, built for the CPU with one AMD family's lane layouts."""

import ctypes
import sys

from filelock import FileLock

from helpers import ROOT
from helpers.native import run, tool
from strata._binding.native import library_name

SOURCE = ROOT / "libstrata"
FAMILIES = {"RDNA3": 11, "RDNA4": 12, "RDNA2": 10, "CDNA": 9}
AS_AMD, AS_HOPPER = 0, 1  # the shim's GPUs
# What can be broken, and what can be observed, as in native/simt/simt.h.
MATRIX, DOT4, GRAPHS, SQUARE_ROOT = 1, 2, 4, 8
FIRST_GPU, ONE_ADDRESS, READ_ONLY_PINS, PINNED_READS, TRANSFER_QUEUE = 16, 32, 64, 128, 256
HARDWARE_QUEUES, BEHIND_COPIES, STAGED_TRANSFERS, BATCHES, LONGEST_WAIT_MS = OBSERVATIONS = range(5)


class Runtime:
    """The controls of a built shim's runtime. A `with` block resets it, before and after."""

    def __init__(self, path):
        self.path = str(path)
        library = ctypes.CDLL(self.path)
        self.break_ = library.strata_simt_break
        self.cap_pins = library.strata_simt_cap_pins
        self.allocate_and_free = library.strata_simt_allocate_and_free
        self.observed = library.strata_simt_observed

    def __enter__(self):
        for what in OBSERVATIONS:
            self.observed(what)
        return self

    def __exit__(self, *_):
        self.break_(0)
        self.cap_pins(0)


def library_in(folder, family):
    return folder / library_name(f"simt{FAMILIES[family]}")


def build(folder, family):
    """Several workers may share the folder."""
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "build.ninja").exists():
            options = {"STRATA_CUDA": "OFF", "STRATA_HIP": "OFF", "STRATA_SIMT": "9;10;11;12"}
            options |= {"Python_EXECUTABLE": sys.executable, "CMAKE_MAKE_PROGRAM": tool("ninja")}
            run(
                tool("cmake"),
                "-S",
                SOURCE,
                "-B",
                folder,
                "-GNinja",
                *(f"-D{k}={v}" for k, v in options.items()),
            )
        run(tool("ninja"), "-C", folder, f"strata-simt{FAMILIES[family]}")
    return library_in(folder, family)
