"""The JSONL file of rows, which is also all that a job needs to resume.

Rows are only ever appended, so a crash can do no more than tear the last line. Of two rows for one document
and question the later counts. `tidy` drops the earlier ones, by writing a new file and renaming it.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from strata._errors import BusyError
from strata._support.atomic import claim
from strata.batch._fingerprints import VERSION
from strata.batch._rows import Row
from strata.batch._scratch import scratch_table

_OPENING = b'{"document": '
# `rank` is a row's place in this job, or NULL if the job has not come to it.
_INDEX = "rows (key BLOB PRIMARY KEY, fingerprint TEXT, failed INT, start INT, size INT, rank INT)"


def _key(document: str, question: str) -> bytes:
    return hashlib.sha256(json.dumps([document, question]).encode()).digest()[:16]


@contextmanager
def open_journal(path: Path) -> Iterator["Journal"]:
    with scratch_table(_INDEX) as index, closing(Journal(path, index)) as journal:
        journal.load()
        yield journal


class Journal:
    def __init__(self, path: Path, index: sqlite3.Connection) -> None:
        self._path, self._index = Path(os.path.realpath(path)), index
        index.execute("CREATE INDEX failures ON rows (fingerprint) WHERE failed")
        self._locks = ExitStack()
        self._file = self._lock(self._path)
        self._changed = False

    def close(self) -> None:
        self._locks.close()

    def _lock(self, path: Path) -> BinaryIO:
        """The kernel frees the lock when its process dies, however that happens."""
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} cannot hold a job's rows, since it is not a regular file")
        while True:
            with ExitStack() as stack:
                file = stack.enter_context(path.open("a+b", buffering=0))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise BusyError(f"another job is writing to {path}") from None
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):  # or it has just been tidied
                    self._locks.push(stack.pop_all())
                    return file

    def load(self) -> None:
        """Changes nothing unless the whole file is a job's."""
        start, line, row = 0, b"\n", None
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (row := self._parse(line, number)) is None:
                    self._changed = True
                else:
                    self._note(row, start, len(line), None)
                start += len(line)
        if not line.endswith(b"\n"):
            if row is None:
                self._file.truncate(start - len(line))
            else:
                self._write(b"\n")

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
        key, failed = _key(row["document"], row["question"]), row["error"] is not None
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

    def _write(self, data: bytes) -> int:
        """All of `data` is on the disk, at the offset returned, or none of it is."""
        start = self._file.seek(0, os.SEEK_END)
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            os.fsync(self._file.fileno())
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(start)
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        return start

    def append(self, rows: Sequence[tuple[int, Row]]) -> None:
        # A file name that is not UTF-8 has lone surrogates, which come out as JSON's own escapes.
        lines = [
            (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace") for _, row in rows
        ]
        start = self._write(b"".join(lines))
        self._changed = True
        for (rank, row), line in zip(rows, lines, strict=True):
            self._note(row, start, len(line), rank)
            start += len(line)

    def tidy(self) -> None:
        """The last step. Leaves each row once: other jobs' rows first, then this one's in order."""
        if not self._changed:
            return
        with claim(self._path) as draft:
            with draft.path.open("wb") as file:
                for start, size in self._index.execute("SELECT start, size FROM rows ORDER BY rank, start"):
                    line = os.pread(self._file.fileno(), size, start)
                    file.write(line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") + b"\n")
            shutil.copymode(self._path, draft.path)
            self._locks.callback(os.close, os.dup(draft.descriptor))  # the draft's lock becomes the file's
            draft.publish()

    def rows(self) -> Iterator[Row]:
        """Once it is tidy."""
        with self._path.open("rb") as file:
            yield from map(json.loads, file)
