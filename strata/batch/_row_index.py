"""Which lines of a job's file count, and where they are."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from strata.batch._corpus import key_of
from strata.batch._fingerprints import digest
from strata.batch._paths import absolute
from strata.batch._rows import Row
from strata.batch._scratch import scratch_table

# `rank` is a row's place in this job, or NULL if the job has not come to it. `name` is a hash of the id, and
# is set only for rows of version 1, which may have no better key.
_TABLE = (
    "rows (key TEXT, question TEXT, failed INT, file TEXT, name TEXT, start INT, size INT, rank INT, "
    "PRIMARY KEY (key, question, failed))"
)


class Entry(NamedTuple):
    start: int
    size: int


def document_key(row: Row) -> str:
    """A row of version 1 has only its id, which for a whole file was the path."""
    if row["digests"]:
        return row["digests"]["key"]
    if os.path.isfile(row["document"]):
        return key_of(absolute(row["document"]))
    return key_of(None, row["document"])


@contextmanager
def open_index() -> Iterator["RowIndex"]:
    with scratch_table(_TABLE) as database:
        database.execute("CREATE INDEX starts ON rows (start)")
        database.execute("CREATE INDEX names ON rows (name) WHERE name IS NOT NULL")
        yield RowIndex(database)


class RowIndex:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def note(self, row: Row, entry: Entry, rank: int | None) -> bool:
        """Whether it replaces an earlier row. An error never replaces the answer to an unchanged file."""
        digests = row["digests"]
        place = document_key(row), digest(row["question"])
        failed = row["error"] is not None
        file = digests["file"] if digests else None
        delete = "DELETE FROM rows WHERE key = ? AND question = ?"
        if row["stale"]:
            deleted = self._execute(f"{delete} AND failed = ?", (*place, failed))
        elif failed and file:
            deleted = self._execute(f"{delete} AND (failed OR file != ?)", (*place, file))
        else:
            deleted = self._execute(delete, place)
        name = None if digests else digest(row["document"])
        self._execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*place, failed, file, name, *entry, rank)
        )
        return bool(deleted.rowcount)

    def answer(self, key: str, question: str) -> Entry | None:
        query = "SELECT start, size FROM rows WHERE key = ? AND question = ? AND NOT failed"
        return next(map(Entry._make, self._execute(query, (key, digest(question)))), None)

    def of_version_1(self, id: str, question: str) -> list[Entry]:
        query = "SELECT start, size FROM rows WHERE name = ? AND question = ?"
        return list(map(Entry._make, self._execute(query, (digest(id), digest(question)))))

    def rank(self, entry: Entry, rank: int) -> None:
        self._execute("UPDATE rows SET rank = ? WHERE start = ?", (rank, entry.start))

    def drop(self, entry: Entry) -> bool:
        return bool(self._execute("DELETE FROM rows WHERE start = ?", (entry.start,)).rowcount)

    def unranked(self, end: int) -> Iterator[Entry]:
        """Those before `end` that the job has not come to. The index may change while they are taken."""
        query = (
            "SELECT start, size FROM rows WHERE start > ? AND start < ? AND rank IS NULL "
            "ORDER BY start LIMIT 1"
        )
        entry = Entry(-1, 0)
        while found := self._execute(query, (entry.start, end)).fetchone():
            entry = Entry(*found)
            yield entry

    def in_order(self) -> Iterator[Entry]:
        """Other jobs' rows first, then this one's."""
        return map(Entry._make, self._execute("SELECT start, size FROM rows ORDER BY rank, start"))
