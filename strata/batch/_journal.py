"""The JSONL file of rows, which is also all that a job needs to resume.

Rows are only ever appended, so a crash can do no more than tear the last line. Of two rows for one document
and question the later counts. `tidy` drops the earlier ones, by writing a new file and renaming it.
"""

import codecs
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import cast

from strata._errors import BusyError
from strata._support.append_only import AppendOnlyFile
from strata.batch._fingerprints import VERSION
from strata.batch._rows import Row
from strata.batch._scratch import scratch_key, scratch_table

_OPENING = b'{"document": '
# `rank` is a row's place in this job, or NULL if the job has not come to it.
_INDEX = "rows (key BLOB PRIMARY KEY, fingerprint TEXT, failed INT, start INT, size INT, rank INT)"


def _key(document: str, question: str) -> bytes:
    return scratch_key(json.dumps([document, question]))


@contextmanager
def open_journal(path: Path) -> Iterator["Journal"]:
    with scratch_table(_INDEX) as index, closing(Journal(path, index)) as journal:
        journal.load()
        yield journal


class Journal:
    def __init__(self, path: Path, index: sqlite3.Connection) -> None:
        self._path = Path(os.path.realpath(path))
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} cannot hold a job's rows, since it is not a regular file")
        self._index = index
        index.execute("CREATE INDEX failures ON rows (fingerprint) WHERE failed")
        try:
            self._file = AppendOnlyFile(self._path)
        except BlockingIOError:
            raise BusyError(f"another job is writing to {self._path}") from None
        self._changed = False

    def close(self) -> None:
        self._file.close()

    def load(self) -> None:
        """Changes nothing unless the whole file is a job's."""
        start = 0
        line = b"\n"
        row = None
        for number, line in enumerate(self._file.lines(), 1):
            row = self._parse(line, number)
            if row is None:
                self._changed = True
            else:
                self._note(row, start, len(line), None)
            start += len(line)
        if not line.endswith(b"\n"):
            if row is None:
                self._file.truncate(start - len(line))
            else:
                self._file.append(b"\n")

    def _parse(self, line: bytes, number: int) -> Row | None:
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
                if not fingerprint.startswith(f"{VERSION}-"):
                    raise ValueError(f"{self._path}: line {number} was written by a newer strata")
                return cast(Row, row)
        raise ValueError(
            f"{self._path}: line {number} is not a row of a job, so the file is left as it is: "
            "write to another, or remove the line"
        )

    def _note(self, row: Row, start: int, size: int, rank: int | None) -> None:
        key = _key(row["document"], row["question"])
        failed = row["error"] is not None
        if self._index.execute("DELETE FROM rows WHERE key = ?", (key,)).rowcount:
            self._changed = True
        values = key, row["fingerprint"], failed, start, size, rank
        self._index.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)

    def keep(self, document: str, question: str, fingerprints: tuple[str, str], rank: int) -> bool:
        """Whether the file has an answer with one of `fingerprints`, which then takes this `rank`."""
        update = "UPDATE rows SET rank = ? WHERE key = ? AND NOT failed AND fingerprint IN (?, ?)"
        return bool(self._index.execute(update, (rank, _key(document, question), *fingerprints)).rowcount)

    def drop_failures(self, fingerprint: str) -> None:
        """Of earlier runs."""
        delete = "DELETE FROM rows WHERE failed AND fingerprint = ? AND rank IS NULL"
        self._changed |= bool(self._index.execute(delete, (fingerprint,)).rowcount)

    def append(self, rows: Sequence[tuple[int, Row]]) -> None:
        # A file name that is not UTF-8 has lone surrogates, which come out as JSON's own escapes.
        lines = [
            (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace") for _, row in rows
        ]
        start = self._file.append(b"".join(lines))
        self._changed = True
        for (rank, row), line in zip(rows, lines, strict=True):
            self._note(row, start, len(line), rank)
            start += len(line)

    def tidy(self) -> None:
        """The last step. Leaves each row once: other jobs' rows first, then this one's in order."""
        if not self._changed:
            return
        places = self._index.execute("SELECT start, size FROM rows ORDER BY rank, start")
        lines = (self._file.read(start, size) for start, size in places)
        # An editor may have added a BOM or carriage returns.
        self._file.replace(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n" for line in lines)

    def rows(self) -> Iterator[Row]:
        """Once it is tidy."""
        return map(json.loads, self._file.lines())
