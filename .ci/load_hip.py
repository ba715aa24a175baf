"""load_hip.py ROCM: runs the installed HIP backend on a mock of each version of the runtime.

ROCM has HIP's headers. Where it has a real runtime too, that must have every function that the backend calls.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOCK = ROOT / "tests/native/mock_hip.c"
SURVEY = (
    "from strata._devices.discovery import survey; found, problems = survey('hip'); print(found, problems)"
)
RUN = """
import ctypes, sys
from strata._devices.conformance.suite import MODEL
MODEL.run(devices=[found[0].device])
mock = ctypes.CDLL(sys.argv[1])
print(*(ctypes.c_int.in_dll(mock, f"mock_{name}").value for name in ("launches", "nodes")))
"""


def build_mock(rocm: Path, library: Path, major: int) -> None:
    """Each function that the mock's source lacks does nothing, and succeeds."""
    called = re.findall(r"X\((hip\w+),", (ROOT / "libstrata/gpu/vendor/hip_loader.cpp").read_text())
    rest = library.with_name("rest.c")
    rest.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in called))
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-DMAJOR={major}", f"-I{rocm / 'include'}"]
    subprocess.run(["cc", *flags, MOCK, rest, "-o", library], check=True)


def expect(pattern: str, script: str, *arguments: Path, **environment: Path) -> None:
    command = [sys.executable, "-P", "-c", script, *arguments]
    printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    if not re.search(pattern, printed, re.DOTALL):
        sys.exit(f"expected {pattern!r} in:\n{printed}")


def main(rocm: Path) -> None:
    for major in (6, 7):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "lib", f"libamdhip64.so.{major}")
            library.parent.mkdir()
            build_mock(rocm, library, major)
            pattern = rf"hip:1.*gfx1100, HIP {major}\.0.*no code for mock \(gfx1036.*\n[1-9]\d* [1-9]\d*$"
            expect(pattern, SURVEY + RUN, library, ROCM_PATH=Path(folder))
    if (rocm / "lib/libamdhip64.so.6").exists() and not Path("/dev/kfd").exists():
        # conda-forge's runtime needs its own, newer libstdc++.
        expect(
            "no ROCm-capable device|hipErrorNoDevice", SURVEY, ROCM_PATH=rocm, LD_LIBRARY_PATH=rocm / "lib"
        )
    print("The HIP backend loads HIP 6 and 7, and finds its kernels behind a GPU that it has no code for.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
