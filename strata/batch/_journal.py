"""The JSONL file of rows, which is also all that a job needs to resume.

Rows are only ever appended, so a crash can do no more than tear the last line. Of two rows for one document
and question the later counts. `tidy` drops the earlier ones, by writing a new file and renaming it.
"""

import codecs
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from strata._errors import BusyError
from strata._support.append_only import AppendOnlyFile
from strata._support.host import files
from strata.batch import _row_file
from strata.batch._row_index import Entry, RowIndex, open_index
from strata.batch._rows import Row


@contextmanager
def open_journal(path: Path) -> Iterator["Journal"]:
    with open_index() as index, closing(Journal(path, index)) as journal:
        journal.load()
        yield journal


def stored_rows(path: Path) -> Iterator[Row]:
    """The rows that count, without taking the file from a job that is writing to it."""
    with files.open_shared(path) as file, open_index() as index:
        start = 0
        for number, line in enumerate(file, 1):
            if row := _row_file.check(line, number, path):
                index.note(row, Entry(start, len(line)), None)
            start += len(line)
        for entry in index.in_order():
            file.seek(entry.start)
            yield _row_file.decode(file.read(entry.size))


class Journal:
    def __init__(self, path: Path, index: RowIndex) -> None:
        self._path = Path(os.path.realpath(path))
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} cannot hold a job's rows, since it is not a regular file")
        self.index = index
        try:
            self._file = AppendOnlyFile(self._path)
        except BlockingIOError:
            raise BusyError(f"another job is writing to {self._path}") from None
        self._changed = False
        self._end = 0
        self.last_written = self._path.stat().st_mtime

    def close(self) -> None:
        self._file.close()

    def load(self) -> None:
        """Changes nothing unless the whole file is a job's."""
        line = b"\n"
        row = None
        for number, line in enumerate(self._file.lines(), 1):
            row = _row_file.check(line, number, self._path)
            if row is None or self.index.note(row, Entry(self._end, len(line)), None):
                self._changed = True
            self._end += len(line)
        if not line.endswith(b"\n"):
            if row is None:
                self._end -= len(line)
                self._file.truncate(self._end)
            else:
                self._end = self._file.append(b"\n") + 1

    def row(self, entry: Entry) -> Row:
        """Until `tidy`, even one that has been replaced or dropped."""
        return _row_file.decode(self._file.read(*entry))

    def untouched(self) -> Iterator[tuple[Entry, Row]]:
        """The rows that are there now, and that this job has neither written nor kept."""
        return ((entry, self.row(entry)) for entry in self.index.unranked(self._end))

    def drop(self, entry: Entry) -> None:
        self._changed |= self.index.drop(entry)

    def append(self, rows: Sequence[tuple[int | None, Row]]) -> None:
        """Each with its rank."""
        if not rows:
            return
        lines = [_row_file.encode(row) for _, row in rows]
        self._end = self._file.append(b"".join(lines))
        self._changed = True
        for (rank, row), line in zip(rows, lines, strict=True):
            self.index.note(row, Entry(self._end, len(line)), rank)
            self._end += len(line)

    def tidy(self) -> None:
        """The last step. Leaves each row once."""
        if self._changed:
            lines = (self._file.read(*entry) for entry in self.index.in_order())
            # An editor may have added a BOM or carriage returns.
            self._file.replace(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n" for line in lines)

    def rows(self) -> Iterator[Row]:
        """Once it is tidy."""
        return map(_row_file.decode, self._file.lines())
