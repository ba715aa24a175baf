"""Runs code on untrusted input in a child process, within limits on memory and time.

Whatever that input does to a parser then costs one request, and not the user's process. The child has the
user's rights: this contains crashes, hangs and bloat, and is no defence against code that is itself hostile.
"""

import json
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from strata._support import sandbox_child
from strata._support.host import children
from strata._support.sandbox_child import MEMORY_STATUS, Limits, receive, send

__all__ = ["ChildEndedError", "Limits", "MemoryLimitError", "SandboxedScript", "StartError", "TimeLimitError"]

_START_SECONDS = 120  # enough to import strata from a cold network disk
# Besides its limit on time, we give up on a child that is stopped, or has under a twentieth of a processor.
_SLOWDOWN = 20
_LEAST_PATIENCE = 10  # seconds, since a busy machine may not even run the child within a very short limit
_WATCH_SECONDS = 0.02  # between two looks at a child that works, and at Ctrl-C


class StartError(OSError):
    """No child could be started, as in a frozen application."""


class ChildEndedError(Exception):
    """The child ended before its last reply. Its subclasses are for the limits."""


class TimeLimitError(ChildEndedError):
    pass


class MemoryLimitError(ChildEndedError):
    pass


class SandboxedScript:
    """The child starts at the first request, serves those that follow, and is replaced if one ends it.

    Args:
        script: a Python file that defines `handle(request)`, which yields the replies as non-empty bytes.
        only_package: if the script needs just this and the standard library, the child starts faster.
            Otherwise it can import all that we can.
    """

    def __init__(self, script: str, only_package: str | None = None) -> None:
        self._script = script
        self._only_package = only_package
        self._idle: dict[int, _Child] = {}  # by our process id: after os.fork the parent's child is not ours
        self._closed = False

    def close(self) -> None:
        self._closed = True
        if child := self._idle.pop(os.getpid(), None):
            child.stop()

    def run(self, request: bytes, limits: Limits) -> Iterator[bytearray]:
        """Yields the replies, or raises `StartError` or `ChildEndedError`."""
        child, reply = self._begin(request, limits)
        try:
            while reply:
                yield reply
                reply = child.receive()
        except BaseException:
            child.stop()  # the rest of its replies would be taken for the next request's
            raise
        self._idle[os.getpid()] = child
        if self._closed:
            self.close()

    def _begin(self, request: bytes, limits: Limits) -> tuple["_Child", bytearray]:
        if child := self._idle.pop(os.getpid(), None):
            try:
                return child, child.ask(request, limits)
            except TimeLimitError:
                raise
            except ChildEndedError:
                pass  # it may have been killed while idle, or still hold an earlier request's memory
        child = _Child(self._script, self._only_package)
        return child, child.ask(request, limits)


class _Child:
    """It is stopped by whatever cuts an exchange short, Ctrl-C included."""

    def __init__(self, script: str, only_package: str | None) -> None:
        if only_package:
            flags = ["-I", "-S", "-B"]
            start = {"script": script, "path": [_folder_of(only_package)], "preload": [only_package]}
        else:
            flags = ["-P"]
            start = {"script": script, "path": list(map(str, sys.path)), "preload": []}
        self._warden = children.Warden()
        try:
            self._process, self._channel = _spawn(flags)
            # Not at exit, when a daemon thread may be using it. The child ends once our socket is gone.
            weakref.finalize(self, _stop, self._process, self._channel, self._warden).atexit = False
            self._channel.settimeout(_START_SECONDS)
            self._warden.adopt(*json.loads(self._exchange(json.dumps(start).encode())))
        except (OSError, ChildEndedError) as error:
            raise StartError(f"no child process could be started: {error}") from error

    def stop(self) -> None:
        _stop(self._process, self._channel, self._warden)

    def ask(self, request: bytes, limits: Limits) -> bytearray:
        self._channel.settimeout(max(_SLOWDOWN * limits.seconds, _LEAST_PATIENCE))
        self._warden.limit(limits)
        return self._exchange(json.dumps(limits).encode(), request)

    def receive(self) -> bytearray:
        return self._exchange()

    def _exchange(self, *messages: bytes) -> bytearray:
        try:
            if messages:
                send(self._channel, *messages)
            self._await_reply()
            return receive(self._channel)
        except ConnectionError:
            status = self._process.wait()
            self.stop()
            raise _explain(status) from None
        except TimeoutError:
            self.stop()
            raise TimeLimitError("stalled") from None
        except BaseException:
            self.stop()
            raise

    def _await_reply(self) -> None:
        patience = self._channel.gettimeout() or 0
        deadline = time.perf_counter() + patience
        self._warden.start_clock()
        self._channel.settimeout(_WATCH_SECONDS)
        while True:
            try:
                self._channel.recv(1, socket.MSG_PEEK)
                break
            except TimeoutError:
                if time.perf_counter() > deadline:
                    raise
                self._warden.check()
        self._channel.settimeout(patience)


def _folder_of(package: str) -> str:
    spec = find_spec(package)
    if not (spec and spec.origin):
        raise StartError(f"no child process could be started: {package} is not a folder of files")
    return str(Path(spec.origin).parents[1])


def _spawn(flags: list[str]) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    # Where Python is embedded or frozen, this names the application, which must not be run a second time.
    if "python" not in Path(sys.executable or "").name.lower() or hasattr(sys, "frozen"):
        raise OSError(f"{sys.executable!r} is not a Python interpreter")
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            command = [sys.executable, *flags, sandbox_child.__file__, children.CONFINEMENT]
            process = children.start(command, theirs)
        except BaseException:
            ours.close()
            raise
    return process, ours


def _stop(process: "subprocess.Popen[bytes]", channel: socket.socket, warden: children.Warden) -> None:
    warden.close()
    channel.close()
    if process.poll() is None:  # after os.fork it is not our child, and so counts as ended
        process.kill()
        process.wait()


def _explain(status: int) -> ChildEndedError:
    if status in children.OUT_OF_TIME:
        return TimeLimitError("ran out of time")
    if status == MEMORY_STATUS:
        return MemoryLimitError("ran out of memory")
    return ChildEndedError(f"crashed, with status {status}")
