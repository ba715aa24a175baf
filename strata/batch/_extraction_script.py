"""What the child process of `_extraction.py` runs: a request names a file, and each reply is a record."""

import dataclasses
import gc
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from strata.batch._formats.columns import Columns
from strata.batch._formats.files import read_file
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

_CONTEXT_BYTES = 20  # shown on each side of bytes that cannot be decoded: enough to search for
_DEEPEST_CALLS = 10_000  # the readers recurse, and old web pages nest a thousand elements that never close
# A parsed file is millions of objects. Python's frequent search for cycles would outgrow the parsing.
_NEW_OBJECTS = 100_000
_EXTRAS = {"pypdfium2": "pdf", "openpyxl": "office", "pptx": "office", "pyarrow": "tables", "PIL": "vision"}

chardet.detect("déjà vu".encode("cp1252"))  # it loads its models now, before the limit on memory applies


def handle(request: bytearray) -> Iterator[bytes]:
    sys.setrecursionlimit(_DEEPEST_CALLS)
    gc.set_threshold(_NEW_OBJECTS)
    settings = json.loads(request)
    for record in _read(Path(settings["path"]), settings):
        record.left_out = {kind: count for kind, count in record.left_out.items() if count}
        yield json.dumps(dataclasses.astuple(record)).encode()


def _read(path: Path, settings: dict[str, Any]) -> Iterator[Record]:
    columns = Columns(settings["text_columns"], settings["id_column"], settings["asked"])
    try:
        yield from read_file(path, columns, settings["encoding"], settings["tower"])
    except MemoryError:
        raise
    except Exception as error:  # parsers raise all manner of things at damaged files
        yield Record(error=_explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, FormatError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
        return f"reading it needs {error.name}: run `pip install 'strata-llm[{extra}]'`"
    if isinstance(error, ImportError):
        return f"a library that reads it cannot be loaded: {error!s:.200}"
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(0, error.start - _CONTEXT_BYTES) : error.end + _CONTEXT_BYTES]
        return f"it is not {error.encoding} near {near!r}: name its encoding with --encoding, or in Files"
    return f"it is damaged: {type(error).__name__}: {error!s:.200}"
