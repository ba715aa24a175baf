"""Reading files in a subprocess, so that a hostile or damaged one costs a row and not the job."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.batch._formats.tables import Record

_MEMORY_STATUS = 86


class Extractor:
    """The process starts at the first file, serves all that follow, and is replaced if one ends it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = {**settings, "memory_status": _MEMORY_STATUS}
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "strata.batch._extraction_process", json.dumps(self._settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is the job's to handle
        )

    def read(self, path: Path) -> Iterator[Record]:
        """Take all of one file's records before the next file's. A file's own error has its path as id."""
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(str(path)).encode() + b"\n")
            process.stdin.flush()
        while (line := process.stdout.readline()).endswith(b"\n"):
            if line == b"\n":
                return
            yield Record(*json.loads(line))
        reason = self._explain(process.wait())
        self.close()
        yield Record(id=str(path), error=reason)

    def _explain(self, status: int) -> str:
        if status == -signal.SIGALRM:
            return f"extraction took more than its limit of {self._settings['timeout']:g} seconds"
        if status == _MEMORY_STATUS:
            return f"extraction needed more than its limit of {self._settings['memory']:,} bytes of memory"
        return f"extraction crashed, with status {status}"

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()
