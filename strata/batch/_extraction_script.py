"""What the child process of `_extraction.py` runs: a request names a file, and each reply is a record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strata.batch._formats import FormatError, file_text
from strata.batch._formats.tables import Columns, Record, is_table, records

_CONTEXT_BYTES = 20  # shown on each side of bytes that cannot be decoded: enough to search for


def handle(request: bytearray) -> Iterator[bytes]:
    settings = json.loads(request)
    for record in _read(Path(settings["path"]), settings):
        yield json.dumps(record).encode()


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
        near = error.object[max(0, error.start - _CONTEXT_BYTES) : error.end + _CONTEXT_BYTES]
        return f"it is not {error.encoding} near {near!r}"
    return f"it is damaged: {type(error).__name__}: {error!s:.200}"
