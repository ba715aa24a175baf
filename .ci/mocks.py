"""Runs an installed GPU backend on a mock of its vendor's runtime."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SURVEY = (
    "from strata._devices.discovery import survey; found, problems = survey({!r}); print(found, problems)\n"
)
RUN = """
import ctypes, sys
from strata._devices.conformance.suite import MODEL
MODEL.run(devices=[found[0].device])
mock = ctypes.CDLL(sys.argv[1])
print(*(ctypes.c_int.in_dll(mock, f"mock_{name}").value for name in ("launches", "nodes")))
"""
LAUNCHED = r"\n[1-9]\d* [1-9]\d*$"


def build_mock(name: str, called: Iterable[str], library: Path, *flags: str) -> None:
    """Each function that the mock's source lacks does nothing, and succeeds."""
    source, rest = ROOT / "tests/native" / name, library.with_name("rest.c")
    defined = re.findall(r"^\S.*? (\w+)\(", source.read_text(), re.MULTILINE)
    rest.write_text("".join(f"int {each}(void) {{ return 0; }}\n" for each in set(called) - set(defined)))
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", *flags, source, rest, "-o", library], check=True)


def expect(pattern: str, script: str, *arguments: Path, **environment: Path) -> str:
    command = [sys.executable, "-P", "-c", script, *arguments]
    variables = os.environ | {name: str(path) for name, path in environment.items()}
    printed = subprocess.check_output(command, env=variables, text=True)
    if not re.search(pattern, printed, re.DOTALL):
        sys.exit(f"expected {pattern!r} in:\n{printed}")
    return printed
