"""The subprocess that reads files: for each request on standard input, a line for each record and a blank."""

import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strata.batch._formats import FormatError, file_text
from strata.batch._formats.tables import Columns, Record, is_table, records


def _limit_memory(allowance: int) -> None:
    """On top of what the interpreter has mapped."""
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + allowance
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (limit if hard < 0 else min(limit, hard), hard))


def _read(path: Path, settings: dict[str, Any]) -> Iterator[Record]:
    try:
        if is_table(path):
            columns = Columns(settings["text_column"], settings["id_column"])
            yield from records(path, columns, settings["encoding"])
        else:
            yield Record(text=file_text(path, settings["encoding"]))
    except MemoryError:
        raise
    except Exception as error:  # parsers raise all manner of things at damaged files
        yield Record(id=str(path), error=_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, FormatError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - 20) : error.end + 20]
        return f"it is not {error.encoding} near {near!r}"
    return f"it is damaged: {type(error).__name__}: {error!s:.200}"


def _serve(settings: dict[str, Any]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library that prints must not garble the replies
    for request in sys.stdin:
        found = _read(Path(json.loads(request)), settings)
        while True:
            # The signal's default action ends the process even inside C code, and even if the job is gone.
            signal.setitimer(signal.ITIMER_REAL, settings["timeout"])
            record = next(found, None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print("" if record is None else json.dumps(record), file=replies, flush=True)
            if record is None:
                break


def main() -> None:
    settings = json.loads(sys.argv[1])
    logging.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _limit_memory(settings["memory"])
    try:
        _serve(settings)
    except MemoryError:
        os._exit(settings["memory_status"])


if __name__ == "__main__":
    main()
