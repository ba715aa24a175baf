"""Which rows of earlier runs no longer hold. An answer is marked as stale, and never just thrown away."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, cast

from strata.batch._corpus import Item
from strata.batch._fingerprints import file_digest
from strata.batch._journal import Journal
from strata.batch._paths import folders_above, is_there
from strata.batch._row_index import Entry, document_key
from strata.batch._rows import Digests, Label, Row
from strata.batch._scratch import scratch_table

_BATCH_ROWS = 1024  # are appended at a time, since each append waits for the disk


def as_stale(row: Row) -> Row:
    return cast(Row, {**row, "stale": True})


class _Changes:
    """A row is dropped only once the one that takes its place is on the disk."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._added: list[tuple[int | None, Row]] = []
        self._dropped: list[Entry] = []

    def replace(self, entry: Entry, row: Row | None) -> None:
        self._dropped.append(entry)
        if row:
            self._added.append((None, row))
        if len(self._dropped) >= _BATCH_ROWS:
            self.flush()

    def outdate(self, entry: Entry, row: Row) -> None:
        if row["error"] is not None:
            self.replace(entry, None)
        elif not row["stale"]:
            self.replace(entry, as_stale(row))

    def flush(self) -> None:
        self._journal.append(self._added)
        for entry in self._dropped:
            self._journal.drop(entry)
        self._added = []
        self._dropped = []


def mark_edited_questions(journal: Journal, questions: Mapping[str, str]) -> None:
    """Before any work, so that it holds even if the job is killed. `questions` has each name's digest.

    A question without a name is named by its text, so an edit to it shows only as its absence.
    """
    changes = _Changes(journal)
    for entry, row in journal.untouched():
        digests = row["digests"]
        if digests and row["question"] in questions:
            if digests["question"] != questions[row["question"]]:
                changes.outdate(entry, row)
        elif digests and digests["unnamed"]:
            changes.outdate(entry, row)
    changes.flush()


@contextmanager
def open_census(folders: set[str]) -> Iterator["Census"]:
    with scratch_table("seen (key TEXT PRIMARY KEY, text TEXT, file TEXT, label TEXT)") as database:
        database.execute("CREATE INDEX texts ON seen (text)")
        database.execute("CREATE TABLE groups (name TEXT PRIMARY KEY, whole INT)")
        yield Census(database, folders)


class Census:
    """The documents that this run has come to. It looks for files in `folders`, which grows as it goes."""

    def __init__(self, database: sqlite3.Connection, folders: set[str]) -> None:
        self._execute = database.execute
        self._folders = folders
        self._file_digest = lru_cache(_BATCH_ROWS)(file_digest)

    def note(self, item: Item, label: Label) -> None:
        digests = label["digests"]
        values = item.key, digests["text"], item.file, json.dumps(label)
        self._execute("INSERT OR REPLACE INTO seen VALUES (?, ?, ?, ?)", values)
        broke_off = item.source is not None and item.record.error is not None and item.record.number is None
        self._execute("INSERT OR REPLACE INTO groups VALUES (?, ?)", (digests["group"], not broke_off))

    def note_origin(self, row: Row) -> None:
        """If a file has come from a folder, those that are gone from there have been moved or removed."""
        if row["source"] and not is_there(row["source"]):
            self._folders.update(folders_above(row["source"])[:1])

    def sweep(self, journal: Journal, *, finished: bool) -> None:
        """Deals with the rows that the run has neither kept nor redone."""
        changes = _Changes(journal)
        for entry, row in journal.untouched():
            digests = row["digests"]
            seen = self._execute("SELECT text, file FROM seen WHERE key = ?", (document_key(row),)).fetchone()
            if digests is None:
                if row["error"] is not None and not seen and self._was_read_whole(document_key(row)):
                    changes.replace(entry, None)
            elif seen:
                text, file = seen
                if text != digests["text"] and (text or not file or file != digests["file"]):
                    changes.outdate(entry, row)
            elif self._has_left(row, digests, finished):
                self._follow(journal, changes, entry, row, digests)
        changes.flush()

    def _was_read_whole(self, group: str) -> bool:
        return bool(self._execute("SELECT 1 FROM groups WHERE name = ? AND whole", (group,)).fetchone())

    def _has_left(self, row: Row, digests: Digests, finished: bool) -> bool:
        """Whether a document that the run did not come to is known to be gone, or changed."""
        if finished and self._was_read_whole(digests["group"]):
            return True
        source = row["source"]
        if source is None or self._folders.isdisjoint(folders_above(source)):
            return False
        return not is_there(source) or self._file_digest(source) not in (digests["file"], None)

    def _follow(self, journal: Journal, changes: _Changes, entry: Entry, row: Row, digests: Digests) -> None:
        """If its text has turned up under another name, the row goes there, unless that has its own."""
        query = "SELECT key, label FROM seen WHERE text = ? LIMIT 1"
        found = self._execute(query, (digests["text"],)).fetchone()
        if not found or row["error"] is not None:
            return changes.outdate(entry, row)
        if own := journal.index.answer(found[0], row["question"]):
            # With other columns in its question, it is another answer.
            is_same = journal.row(own)["question_text"] == row["question_text"] or row["stale"]
            return changes.replace(entry, None) if is_same else changes.outdate(entry, row)
        label = json.loads(found[1])
        moved: dict[str, Any] = {name: label[name] for name in ("document", "source", "columns")}
        moved["digests"] = digests | {name: label["digests"][name] for name in ("key", "group", "file")}
        changes.replace(entry, cast(Row, row | moved))
