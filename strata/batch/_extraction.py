"""Reading files in a child process, so that a hostile or damaged one costs a row and not the job."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from strata._support.sandbox import ChildEndedError, Limits, MemoryLimitError, SandboxedScript, TimeLimitError
from strata.batch._formats.record import Record


class Extractor:
    """One child reads file after file. The limits in `settings` are for each document."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._limits = Limits(memory=settings["memory"], seconds=settings["timeout"])
        self._script = SandboxedScript(str(Path(__file__).with_name("_extraction_script.py")))

    def close(self) -> None:
        self._script.close()

    def read(self, path: Path) -> Iterator[Record]:
        """An error of the file as a whole has no number."""
        request = json.dumps({**self._settings, "path": str(path)}).encode()
        try:
            for reply in self._script.run(request, self._limits):
                yield Record(*json.loads(reply))
        except ChildEndedError as error:
            yield Record(error=f"extraction {self._explain(error)}")

    def _explain(self, error: ChildEndedError) -> str:
        if isinstance(error, TimeLimitError):
            return f"took more than its limit of {self._limits.seconds:g} seconds"
        if isinstance(error, MemoryLimitError):
            return f"needed more than its limit of {self._limits.memory:,} bytes of memory"
        return str(error)
