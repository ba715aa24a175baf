"""load_hip.py ROCM: runs the installed HIP backend on a mock of each version of the runtime.

ROCM has HIP's headers. Where it has a real runtime too, that must have every function that the backend calls.
"""

import re
import sys
import tempfile
from pathlib import Path

from mocks import LAUNCHED, ROOT, RUN, SURVEY, build_mock, expect

WINDOWS = sys.platform == "win32"
LIBRARY = "amdhip64_{}.dll" if WINDOWS else "libamdhip64.so.{}"
# On Windows, such a folder is searched along with the system's own.
ADD_FOLDER = "import os, sys; os.add_dll_directory(os.path.dirname(sys.argv[1]))\n" if WINDOWS else ""


def main(rocm: Path) -> None:
    survey = SURVEY.format("hip")
    called = re.findall(r"X\((hip\w+),", (ROOT / "libstrata/gpu/vendor/hip_loader.cpp").read_text())
    for major in (6, 7):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "lib", LIBRARY.format(major))
            library.parent.mkdir()
            flags = "-D__HIP_PLATFORM_AMD__", f"-DMAJOR={major}", f"-I{rocm / 'include'}"
            build_mock("mock_hip.c", called, library, *flags)
            pattern = rf"hip:1.*gfx1100, HIP {major}\.0.*no code for mock \(gfx1036.*{LAUNCHED}"
            expect(pattern, ADD_FOLDER + survey + RUN, library, ROCM_PATH=Path(folder))
    if WINDOWS:
        expect(r"amdhip64_6\.dll\) was not found", survey)
    elif (rocm / "lib/libamdhip64.so.6").exists() and not Path("/dev/kfd").exists():
        # conda-forge's runtime needs its own, newer libstdc++.
        expect(
            "no ROCm-capable device|hipErrorNoDevice", survey, ROCM_PATH=rocm, LD_LIBRARY_PATH=rocm / "lib"
        )
    print("The HIP backend loads HIP 6 and 7, and finds its kernels behind a GPU that it has no code for.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
