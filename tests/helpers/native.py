"""C programs that use libstrata without Python, and how to build them."""

import shutil
import subprocess

import pytest

from helpers import TESTS
from helpers.systems import WINDOWS


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def build_backend(source, headers, library, *flags):
    """It links to nothing of strata's."""
    strict = "-std=c11", "-pedantic", "-Wall", "-Werror", "-Wl,--no-undefined"
    run(tool("cc"), *strict, "-O2", "-shared", "-fPIC", f"-I{headers}", *flags, source, "-lm", "-o", library)
    return library


def build(name, package, folder, compiler="cc", headers=None):
    """`package` is a folder with the libraries and their headers."""
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    library = f"-I{headers or package / 'include'}", f"-L{package}", f"-Wl,-rpath,{package}", "-lstrata"
    run(tool(compiler), *strict, TESTS / "native" / f"{name}.c", *library, "-o", folder / name)
    if WINDOWS:  # which looks for libraries beside the program
        for library in package.glob("*.dll"):
            shutil.copy(library, folder)
    return folder / name
