"""The GPU backend's own source, built for the CPU with one AMD family's lane layouts."""

import fcntl
import sys

from helpers import ROOT
from helpers.native import run, tool

SOURCE = ROOT / "libstrata"
FAMILIES = {"RDNA3": 11, "RDNA4": 12, "RDNA2": 10, "CDNA": 9}
# For strata_simt_break(), as in native/simt/simt.h.
MATRIX, DOT4, GRAPHS, SQUARE_ROOT = 1, 2, 4, 8


def build(folder, family):
    """Several workers may share the folder."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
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
    return folder / f"libstrata-simt{FAMILIES[family]}.so"
