"""The child's side of the sandbox. Here its parent holds it to its limits: see `children.py`."""

import socket
import sys
from contextlib import nullcontext

assert sys.platform == "win32"


def enter() -> socket.socket:
    channel = socket.fromshare(sys.stdin.buffer.read())
    channel.setblocking(True)
    return channel


def memory_in_use() -> int:
    return 0


def memory_limit(size: int) -> nullcontext[None]:
    return nullcontext()


def time_limit(seconds: float, cpu_time: bool) -> nullcontext[None]:
    return nullcontext()
