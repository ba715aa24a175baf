"""Runs a script in a process to which a preloaded library shows another machine."""

import os
import subprocess
import sys

import pytest

from helpers import TESTS
from helpers.native import run, tool
from helpers.systems import WINDOWS


def build_preload(name, folder):
    if WINDOWS:
        pytest.skip("it preloads a library, to stand in for Linux")
    library = folder / f"{name}.so"
    run(tool("cc"), "-shared", "-fPIC", TESTS / "native" / f"{name}.c", "-o", library, "-ldl")
    return library


def write_files(folder, files):
    for name, text in files.items():
        path = (folder / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def numbers_printed(script, preload, folder):
    """The script may import these helpers."""
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"LD_PRELOAD": str(preload), "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment)
    return tuple(map(int, printed.split()))
