"""What the command line asks of the system."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from strata._support.host import machine, terminal


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def ending(self) -> str:
        return machine.describe_ending(self.status)


def run_python(arguments: Sequence[str], seconds: float) -> Finished:
    """Runs this interpreter again. After `seconds` it is killed, and `TimeoutError` is raised."""
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            encoding=terminal.PIPE_ENCODING,
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not finish in {seconds:g} seconds") from None
    return Finished(done.returncode, done.stdout, done.stderr)


def discard_stdout() -> None:
    """For when its reader has gone, so that Python's flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
