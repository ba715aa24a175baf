"""The parent's side of the sandbox. Here a child keeps to its limits by itself: see `confinement.py`."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

from strata._support.sandbox_child import Limits

assert sys.platform != "win32"

CONFINEMENT = str(Path(__file__).with_name("confinement.py"))
OUT_OF_TIME = (-signal.SIGALRM, -signal.SIGPROF)  # how a child then ends


def start(command: list[str], channel: socket.socket) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a terminal's Ctrl-C is for the parent
    )


class Warden:
    """Holds a child to those limits that it cannot keep by itself."""

    def adopt(self, process_id: int, thread_id: int) -> None:
        """Once the child has started."""

    def limit(self, limits: Limits) -> None:
        """Before each request."""

    def start_clock(self) -> None:
        """Before each reply."""

    def check(self) -> None:
        """Now and then, while the child works. It ends one that has passed a limit."""

    def close(self) -> None:
        """Any number of times."""
