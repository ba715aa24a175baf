"""The lines of a job's JSONL file, in either version of the format."""

import json
from pathlib import Path
from typing import Any, cast

from strata.batch._fingerprints import VERSION
from strata.batch._rows import Row

_OPENING = b'{"document": '
_VERSIONS = tuple(f"{version}-" for version in range(1, VERSION + 1))


def encode(row: Row) -> bytes:
    # A file name that is not UTF-8 has lone surrogates, which come out as JSON's own escapes.
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def decode(line: bytes) -> Row:
    """Of a line that has been checked."""
    return _completed(json.loads(line.decode("utf-8-sig")))


def _completed(row: dict[str, Any]) -> Row:
    """A row of version 1 lacks these fields."""
    lacking: dict[str, Any] = {
        "quote": None,
        "source": None,
        "question_text": None,
        "columns": {},
        "stale": False,
        "digests": None,
    }
    return cast(Row, row | {name: value for name, value in lacking.items() if name not in row})


def check(line: bytes, number: int, path: Path) -> Row | None:
    """None for a blank or a torn line. After a power cut, one may be filled up with zeros."""
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        head = line.partition(b"\0")[0].strip()
        if head[: len(_OPENING)] == _OPENING[: len(head)] and (head or not line.strip(b"\0 \t\r\n")):
            return None
        row = None
    match row:
        case {"document": str(), "question": str(), "error": _, "fingerprint": str(fingerprint)}:
            if not fingerprint.startswith(_VERSIONS):
                raise ValueError(f"{path}: line {number} was written by a newer strata")
            return _completed(row)
    raise ValueError(
        f"{path}: line {number} is not a row of a job, so the file is left as it is: "
        "write to another, or remove the line"
    )
