"""The sandbox's child process, and the messages that it exchanges with its parent.

`sandbox.py` runs this file as a script, and names the system's `confinement.py`.
It imports nothing of strata, so that it can start quickly.
"""

import _thread
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NamedTuple

MEMORY_STATUS = 86  # an exit status that neither Python nor a shell uses
_LENGTH_BYTES = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # Windows has no such signal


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
    channel.sendall(b"".join(parts), _NO_SIGPIPE)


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


def _load(path: str) -> ModuleType:
    module = ModuleType("script")
    SourceFileLoader(module.__name__, path).exec_module(module)
    return module


def _reply(channel: socket.socket, replies: Iterator[bytes], limits: Limits, confinement: ModuleType) -> None:
    """An empty message follows the last reply. The timer rests while the parent is slow to take one."""
    while True:
        with confinement.time_limit(limits.seconds, limits.cpu_time):
            reply = next(replies, b"")
        send(channel, reply)
        if not reply:
            return


def _serve(
    channel: socket.socket, handle: Callable[[bytearray], Iterator[bytes]], confinement: ModuleType
) -> None:
    """Ends when the parent does, or when a request passes a limit."""
    base = confinement.memory_in_use()
    send(channel, json.dumps([os.getpid(), _thread.get_native_id()]).encode())
    while True:
        limits = Limits(*json.loads(receive(channel)))
        request = receive(channel)
        with confinement.memory_limit(base + limits.memory):
            _reply(channel, handle(request), limits, confinement)


def main() -> None:
    confinement = _load(sys.argv[1])
    channel = confinement.enter()
    start = json.loads(receive(channel))
    if sys.flags.isolated:
        sys.path += start["path"]
    else:
        sys.path[:0] = start["path"]
    for name in start["preload"]:
        __import__(name)
    script = _load(start["script"])
    try:
        _serve(channel, script.handle, confinement)
    except MemoryError:
        os._exit(MEMORY_STATUS)


if __name__ == "__main__":
    main()
