"""The sandbox's child process, and the messages that it exchanges with its parent.

`sandbox.py` runs this file as a script. It imports nothing of strata, so that it can start quickly.
"""

import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NamedTuple

MEMORY_STATUS = 86  # an exit status that neither Python nor a shell uses
_LENGTH_BYTES = 8


class Limits(NamedTuple):
    """What the child may spend on each reply.

    Attributes:
        memory: bytes, on top of what it had mapped once it was started.
        seconds: of processor time if `cpu_time`, and otherwise on the clock.
    """

    memory: int
    seconds: float
    cpu_time: bool = False


def send(channel: socket.socket, *messages: bytes) -> None:
    parts = (part for message in messages for part in (len(message).to_bytes(_LENGTH_BYTES), message))
    channel.sendall(b"".join(parts), socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> bytearray:
    size = int.from_bytes(_receive_exactly(channel, _LENGTH_BYTES))
    return _receive_exactly(channel, size)


def _receive_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise ConnectionError("the other process has ended")
        rest = rest[count:]
    return data


def _mapped_bytes() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


def _reply(channel: socket.socket, replies: Iterator[bytes], limits: Limits) -> None:
    """An empty message follows the last reply. The timer rests while the parent is slow to take one."""
    timer = signal.ITIMER_PROF if limits.cpu_time else signal.ITIMER_REAL
    while True:
        # The signal's default action ends the process even inside C code, and even if the parent is gone.
        signal.setitimer(timer, limits.seconds)
        reply = next(replies, b"")
        signal.setitimer(timer, 0)
        send(channel, reply)
        if not reply:
            return


def _serve(channel: socket.socket, handle: Callable[[bytearray], Iterator[bytes]]) -> None:
    """Ends when the parent does, or when a request passes a limit."""
    base = _mapped_bytes()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    send(channel, b"")
    while True:
        limits = Limits(*json.loads(receive(channel)))
        request = receive(channel)
        memory = min(base + limits.memory, sys.maxsize if soft == resource.RLIM_INFINITY else soft)
        resource.setrlimit(resource.RLIMIT_AS, (memory, hard))
        _reply(channel, handle(request), limits)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))  # the next request may be larger


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the user's text
    # The parent may have ignored or blocked these, and a child inherits that.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = socket.socket(fileno=sys.stdin.fileno())
    start = json.loads(receive(channel))
    if sys.flags.isolated:
        sys.path += start["path"]
    else:
        sys.path[:0] = start["path"]
    for name in start["preload"]:
        __import__(name)
    script = ModuleType("script")
    SourceFileLoader(script.__name__, start["script"]).exec_module(script)
    try:
        _serve(channel, script.handle)
    except MemoryError:
        os._exit(MEMORY_STATUS)


if __name__ == "__main__":
    main()
