"""What the command line asks of the system."""

import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def ending(self) -> str:
        """Such as "status 1" or "Segmentation fault"."""
        if self.status < 0:
            return signal.strsignal(-self.status) or f"signal {-self.status}"
        return f"status {self.status}"


def run_python(arguments: Sequence[str], seconds: float) -> Finished:
    """Runs this interpreter again. After `seconds` it is killed, and `TimeoutError` is raised."""
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not finish in {seconds:g} seconds") from None
    return Finished(done.returncode, done.stdout, done.stderr)


def processor_name() -> str:
    """Only the architecture, where Linux gives no name, as on Arm."""
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def discard_stdout() -> None:
    """For when its reader has gone, so that Python's flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
