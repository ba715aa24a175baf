"""Keeps a model file's template from harming the process that opened it.

minijinja's fuel does not cover every way to exhaust memory or the stack, and Rust answers those by ending
the process. So `renderer.py` runs in a child process.
"""

import json
import logging
import os
import threading
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from strata._errors import TemplateError
from strata._support.sandbox import ChildEndedError, Limits, SandboxedScript, StartError
from strata._text import renderer
from strata._text.guard import GUARD

logger = logging.getLogger("strata")

_SPARE_BYTES = 256 << 20  # the memory for any request
_BYTES_PER_BYTE = 200  # and for each byte of it, since a value of a few bytes becomes several objects


class Sandbox:
    """Any thread may render. They take turns, so that one child is enough."""

    def __init__(self) -> None:
        self._script = SandboxedScript(renderer.__file__, only_package="minijinja")
        self._turns: dict[int, threading.Lock] = {}  # by process: after os.fork one may be held for good
        self._in_process = False

    def close(self) -> None:
        self._script.close()

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        """`variables` maps identifiers to plain JSON data, and includes `messages`."""
        request = {
            "source": source,
            "variables": variables,
            "now": datetime.now().isoformat(),
            "guard": GUARD,
        }
        encoded = json.dumps(request, ensure_ascii=False).encode()
        limits = Limits(
            memory=_SPARE_BYTES + _BYTES_PER_BYTE * len(encoded),
            seconds=renderer.cpu_seconds(len(variables["messages"]), len(encoded)),
            cpu_time=True,
        )
        with self._turns.setdefault(os.getpid(), threading.Lock()):
            (reply,) = self._run(encoded, limits)
        answer = json.loads(reply)
        if "error" in answer:
            raise TemplateError(answer["error"])
        return str(answer["text"])

    def _run(self, request: bytes, limits: Limits) -> list[bytes | bytearray]:
        if not self._in_process:
            try:
                return list(self._script.run(request, limits))
            except ChildEndedError:
                raise TemplateError("the chat template failed: it ran out of memory, stack or time") from None
            except StartError as error:
                self._in_process = True
                logger.warning("chat templates run in this process, as %s", error)
        return list(renderer.handle(request))
