"""C programs that use libstrata without Python, and how to build them."""

import shutil
import subprocess
from pathlib import Path

import pytest


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def build(name, package, folder, compiler="cc"):
    """`package` is a folder with the libraries and their headers."""
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    library = f"-I{package}/include", f"-L{package}", f"-Wl,-rpath,{package}", "-lstrata"
    run(tool(compiler), *strict, Path(__file__).with_name(f"{name}.c"), *library, "-o", folder / name)
    return folder / name
