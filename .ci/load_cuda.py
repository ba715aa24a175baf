"""load_cuda.py HEADERS: on Windows, runs the installed CUDA backend on a mock runtime and on NVIDIA's."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mocks import LAUNCHED, RUN, SURVEY, build_mock, expect

from strata._binding.native import DIRECTORY, library_name

# Of two DLLs with one name, the backend gets the one that is loaded already.
PRELOAD = "import ctypes, sys; mock = ctypes.CDLL(sys.argv[1])\n"
COUNT = "print(*(ctypes.c_int.in_dll(mock, f'mock_{name}').value for name in ('kernels', 'faults')))"


def main(headers: str) -> None:
    (runtime,) = DIRECTORY.glob("cudart64_*.dll")
    imports = subprocess.check_output(["objdump", "-p", DIRECTORY / library_name("cuda")], text=True)
    called = re.findall(r"^ +\d+ +(_*cuda\w+)$", imports, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, runtime.name)
        build_mock("mock_cuda.c", called, library, f"-I{headers}")
        script = PRELOAD + SURVEY.format("cuda") + RUN + COUNT
        printed = expect(rf"cuda:0.*{LAUNCHED.removesuffix('$')}\n[1-9]\d* 0$", script, library)
    print(f"The CUDA backend registers {printed.split()[-2]} kernels, and each is in its fatbin.")
    expect(r"^\[\] .*is its driver installed", SURVEY.format("cuda"))
    print("On NVIDIA's own runtime, it says that the driver is missing.")


if __name__ == "__main__":
    main(sys.argv[1])
