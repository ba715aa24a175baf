"""Keeps a model file's template from harming the process that opened it.

minijinja's fuel does not cover every way to exhaust memory or the stack, and Rust answers those by ending
the process. So templates run in a small child process, which starts on first use and is replaced if it dies.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from strata._errors import TemplateError
from strata._text import renderer
from strata._text.guard import GUARD

logger = logging.getLogger("strata")

_START_SECONDS = 30
_SLOWDOWN = 20  # a child that gets less than this share of a processor counts as stalled


def _stop(child: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
    channel.close()
    if child.poll() is None:  # after os.fork it is not our child, and so counts as ended
        child.kill()
        child.wait()


class _Child:
    def __init__(self) -> None:
        spec = find_spec("minijinja")
        is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
        if not (is_python and spec and spec.origin):
            raise OSError(f"{sys.executable!r} is not a Python interpreter with minijinja")
        self.channel, theirs = socket.socketpair()
        with theirs:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-B", renderer.__file__, Path(spec.origin).parents[1]],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # a terminal's Ctrl-C is for the host
                )
            except BaseException:
                self.channel.close()
                raise
        self.stop = weakref.finalize(self, _stop, process, self.channel)
        self.channel.settimeout(_START_SECONDS)
        renderer.receive(self.channel)

    def ask(self, request: bytes, seconds: float) -> Any:
        self.channel.settimeout(seconds)
        renderer.send(self.channel, request)
        return json.loads(renderer.receive(self.channel))


class Sandbox:
    """Any thread may render, and they take turns."""

    def __init__(self) -> None:
        self._turns = {os.getpid(): threading.Lock()}  # after os.fork the parent's may be held for good
        self._idle: dict[int, _Child] = {}
        self._closed = self._alone = False

    def close(self) -> None:
        self._closed = True
        if child := self._idle.pop(os.getpid(), None):
            child.stop()

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        """`variables` maps identifiers to plain JSON data, and includes `messages`."""
        request = {
            "source": source,
            "variables": variables,
            "now": datetime.now().isoformat(),
            "guard": GUARD,
        }
        encoded = json.dumps(request, ensure_ascii=False).encode()
        seconds = _SLOWDOWN * renderer.cpu_seconds(len(variables["messages"]), len(encoded))
        with self._turns.setdefault(os.getpid(), threading.Lock()):
            answer = self._ask(encoded, seconds)
        if "error" in answer:
            raise TemplateError(answer["error"])
        return str(answer["text"])

    def _ask(self, request: bytes, seconds: float) -> Any:
        # Taken out while in use, so that a child whose exchange was cut short is never asked again.
        child = self._idle.pop(os.getpid(), None)
        for fresh in (False, True) if child else (True,):  # an idle one may have been killed meanwhile
            child = self._start() if fresh else child
            if child is None:
                return renderer.answer(json.loads(request))
            try:
                answer = child.ask(request, seconds)
            except BaseException as error:
                child.stop()
                if isinstance(error, OSError):
                    continue
                raise
            self._idle[os.getpid()] = child
            if self._closed:
                self.close()
            return answer
        raise TemplateError("the chat template failed: it ran out of memory, stack or time")

    def _start(self) -> _Child | None:
        if not self._alone:
            try:
                return _Child()
            except OSError as error:
                self._alone = True
                logger.warning("chat templates run in this process, as no child could be started: %s", error)
        return None
