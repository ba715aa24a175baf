"""The child's side of the sandbox. `sandbox_child.py` loads this file by itself."""

import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

assert sys.platform != "win32"


def enter() -> socket.socket:
    """Gives the channel to the parent."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the user's text
    # The parent may have ignored or blocked these, and a child inherits that.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return socket.socket(fileno=sys.stdin.fileno())


def memory_in_use() -> int:
    with open("/proc/self/statm", "rb") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    most = sys.maxsize if soft == resource.RLIM_INFINITY else soft
    resource.setrlimit(resource.RLIMIT_AS, (min(size, most), hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))  # the next request may be larger


@contextmanager
def time_limit(seconds: float, cpu_time: bool) -> Iterator[None]:
    """The signal's default action ends the process even inside C code, and even if the parent is gone."""
    timer = signal.ITIMER_PROF if cpu_time else signal.ITIMER_REAL
    signal.setitimer(timer, seconds)
    yield
    signal.setitimer(timer, 0)
