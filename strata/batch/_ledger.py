"""Which answers of earlier runs serve this one. They are found by content, not by name."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

from strata.batch._corpus import Item, key_of
from strata.batch._fingerprints import Fingerprints, Identity, digest, stamp, text_digest
from strata.batch._journal import Journal
from strata.batch._questions import Survey, filled
from strata.batch._row_index import Entry
from strata.batch._rows import Digests, Label, Outcome, Row
from strata.batch._scratch import scratch_table
from strata.batch._staleness import Census, as_stale, mark_edited_questions, open_census

_EARLIER = "earlier (hash TEXT, name TEXT, start INT, size INT, PRIMARY KEY (hash, name, start))"


@dataclass(frozen=True, slots=True)
class Ticket:
    """A row that is still to be answered. `split` is its fingerprint if the document has to be split."""

    label: Label
    split: str
    rank: int
    item: Item


def _hash(fingerprint: str) -> str:
    return fingerprint.partition("-")[2]


@contextmanager
def open_ledger(journal: Journal, survey: Survey, model: Identity, folders: set[str]) -> Iterator["Ledger"]:
    """However the job ends, the rows that it has shown to be out of date are then marked."""
    fingerprints = Fingerprints(model, survey)
    mark_edited_questions(journal, fingerprints.questions)
    with scratch_table(_EARLIER) as earlier, open_census(folders) as census:
        for entry, row in journal.untouched():
            if row["error"] is None:
                values = _hash(row["fingerprint"]), digest(row["document"]), *entry
                earlier.execute("INSERT INTO earlier VALUES (?, ?, ?, ?)", values)
        try:
            yield Ledger(journal, survey, fingerprints, earlier, census)
        except BaseException:
            with suppress(OSError):  # a full disk must not hide what ended the job
                census.sweep(journal, finished=False)
            raise
        census.sweep(journal, finished=True)


class Ledger:
    def __init__(
        self,
        journal: Journal,
        survey: Survey,
        fingerprints: Fingerprints,
        earlier: sqlite3.Connection,
        census: Census,
    ) -> None:
        self._journal = journal
        self._questions = survey.questions
        self._fingerprints = fingerprints
        self._earlier = earlier
        self._census = census
        self._rank = 0
        self._memory_group: str | None = None

    def admit(self, item: Item) -> dict[str, Ticket]:
        """Keeps the rows that need no work, and gives a ticket for each of the others."""
        text = None if item.record.error else text_digest(item.record.text)
        group = self._group(item)
        tickets = {}
        changed: list[tuple[int | None, Row]] = []
        replaced = []
        for name in self._questions:
            ticket = self._ticket(item, name, text, group)
            found = self._find(ticket) if text else self._find_for_unreadable(ticket)
            if found is None:
                tickets[name] = ticket
                continue
            entry, old = found
            new = _relabelled(old, ticket) if text else cast(Row, {**old, "stale": False})
            if new == old and entry == self._journal.index.answer(item.key, name):
                self._journal.index.rank(entry, ticket.rank)
            else:
                changed.append((ticket.rank, new))
                replaced += self._absorbed(entry, old, item)
            self._census.note_origin(old)
        self._journal.append(changed)
        for entry in replaced:
            self._journal.drop(entry)
        self._census.note(item, ticket.label)
        return tickets

    def record(self, tickets: Mapping[str, Ticket], outcomes: Mapping[str, Outcome]) -> list[Row]:
        rows = []
        outdated: list[tuple[int | None, Row]] = []
        replaced = []
        for name, outcome in outcomes.items():
            ticket = tickets[name]
            row = outcome.row(ticket.label)
            if outcome.parts is not None:
                row["fingerprint"] = ticket.split
            rows.append(row)
            if (
                outcome.error
                and ticket.item.file
                and (entry := self._journal.index.answer(ticket.item.key, name))
            ):
                outdated.append((None, as_stale(self._journal.row(entry))))
            for entry in self._journal.index.of_version_1(ticket.item.id, name):
                old = self._journal.row(entry)
                # An id from a column may have been another table's, whose answer is not ours to drop.
                if old["error"] or not (ticket.item.record.id or outcome.error):
                    replaced.append(entry)
                else:
                    outdated.append((None, as_stale(old)))
        self._journal.append([*outdated, *((tickets[row["question"]].rank, row) for row in rows)])
        for entry in replaced:
            self._journal.drop(entry)
        return rows

    def _group(self, item: Item) -> str:
        """A document in memory stays in the group that it had. A new one joins that of the one before it."""
        if item.source:
            return key_of(item.source)
        for name in self._questions:
            entry = self._journal.index.answer(item.key, name)
            if entry and (digests := self._journal.row(entry)["digests"]):
                self._memory_group = digests["group"]
                break
        self._memory_group = self._memory_group or item.key
        return self._memory_group

    def _ticket(self, item: Item, name: str, text: str | None, group: str) -> Ticket:
        wording = filled(self._questions[name].text, item.record.values)
        whole, split = self._fingerprints.of(text, name, wording) if text else (stamp("unreadable"),) * 2
        digests = Digests(
            key=item.key,
            group=group,
            file=item.file,
            text=text and digest(text, item.record.values if item.record.needs_no_text else None),
            question=self._fingerprints.questions[name],
            request=self._fingerprints.requests[name],
            unnamed=name == self._questions[name].text,
        )
        label = Label(
            document=item.id,
            question=name,
            fingerprint=whole,
            source=item.source,
            question_text=wording,
            columns=item.record.columns,
            digests=digests,
        )
        self._rank += 1
        return Ticket(label, split, self._rank, item)

    def _find(self, ticket: Ticket) -> tuple[Entry, Row] | None:
        """The document's own row if that still holds, or else any answer to the same text and question."""
        hashes = _hash(ticket.label["fingerprint"]), _hash(ticket.split)
        if entry := self._journal.index.answer(ticket.item.key, ticket.label["question"]):
            row = self._journal.row(entry)
            if _hash(row["fingerprint"]) in hashes:
                return entry, row
        query = "SELECT start, size FROM earlier WHERE hash IN (?, ?)"
        found = self._earlier.execute(
            f"{query} AND name = ? LIMIT 1", (*hashes, digest(ticket.item.id))
        ).fetchone()
        found = found or self._earlier.execute(f"{query} LIMIT 1", hashes).fetchone()
        return (Entry(*found), self._journal.row(Entry(*found))) if found else None

    def _find_for_unreadable(self, ticket: Ticket) -> tuple[Entry, Row] | None:
        """A file that could be read before, and has the same bytes now, has the same answer."""
        item = ticket.item
        entry = self._journal.index.answer(item.key, ticket.label["question"])
        if entry is None or item.file is None or item.record.number is not None:
            return None
        row = self._journal.row(entry)
        then = row["digests"]
        if then is None:  # version 1 has no digest of the bytes
            holds = not row["stale"] and os.path.getmtime(item.path) <= self._journal.last_written
        else:
            holds = (
                then["file"] == item.file and then["request"] == self._fingerprints.requests[row["question"]]
            )
        return (entry, row) if holds else None

    def _absorbed(self, entry: Entry, old: Row, item: Item) -> list[Entry]:
        """A row of version 1 has no source, so its id must tell whether it was this document's."""
        if old["digests"]:
            return []
        same_name = os.path.basename(old["document"]) == os.path.basename(item.id)
        renamed = item.source and not item.record.id and not os.path.exists(old["document"])
        return [entry] if same_name or renamed else []


def _relabelled(old: Row, ticket: Ticket) -> Row:
    fingerprint = ticket.label["fingerprint"] if old.get("parts") is None else ticket.split
    return cast(Row, {**old, **ticket.label, "fingerprint": fingerprint, "stale": False})
