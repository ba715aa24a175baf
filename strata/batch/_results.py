"""A job's rows as a table. Stale rows are left out."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from strata.batch._row_index import document_key
from strata.batch._rows import Row
from strata.batch._scratch import scratch_table

Layout: TypeAlias = Literal["wide", "long"]
Rows: TypeAlias = Callable[[], Iterable[Row]]

_FIELDS = ("document", "question", "answer", "error", "finish_reason", "probabilities", "parts")
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_SECONDS = ("prompt_seconds", "decode_seconds")
_NEWER_FIELDS = ("source", "question_text", "quote", "columns")
FIRST_LONG_HEADER = (*_FIELDS, *_COUNTS, *_SECONDS)  # all that version 1 wrote

# A column of the wide table: its section, the question or column that it is from, and the name it would like.
_Column = tuple[int, str, str]
_OWN, _CARRIED, _ANSWERS, _ERRORS = range(4)


@dataclass(frozen=True, slots=True)
class Grid:
    """`lines` may be called more than once, so that a table need not fit in memory."""

    header: list[str]
    lines: Callable[[], Iterator[list[Any]]]


def grid(rows: Rows, layout: Layout) -> Grid:
    def current() -> Iterator[Row]:
        return (row for row in rows() if not row["stale"])

    if layout == "long":
        return Grid([*FIRST_LONG_HEADER, *_NEWER_FIELDS], lambda: map(long_line, current()))
    columns = _wide_columns(current())
    return Grid(_distinct(columns), lambda: _wide_lines(current(), columns))


def long_line(row: Row) -> list[Any]:
    figures = *map(row["usage"].get, _COUNTS), *map(row["timings"].get, _SECONDS)
    return [*map(row.get, _FIELDS), *figures, *(row.get(name) or None for name in _NEWER_FIELDS)]


def _cells(row: Row) -> Iterator[tuple[_Column, Any]]:
    question = row["question"]
    yield (_OWN, "", "document"), row["document"]
    if row["source"]:
        yield (_OWN, "", "source"), row["source"]
    for name, value in row["columns"].items():
        yield (_CARRIED, "", name), value
    for name, value in _flattened(question, row["answer"]):
        yield (_ANSWERS, question, name), value
    if odds := row.get("probabilities"):
        yield (_ANSWERS, question, f"{question}:probability"), odds.get(row["answer"])
    if quote := row["quote"]:
        yield (_ANSWERS, question, f"{question}:quote"), quote["text"]
        if quote["page"] is None:
            yield (_ANSWERS, question, f"{question}:offset"), quote["start"]
        else:
            yield (_ANSWERS, question, f"{question}:page"), quote["page"]
    if row["error"] is not None:
        yield (_ERRORS, question, f"{question}:error"), row["error"]


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}", each)
    else:
        yield name, value


def _wide_columns(rows: Iterable[Row]) -> list[_Column]:
    """A question's columns stay together. One that is only the null of an object with fields is dropped."""
    has_value: dict[_Column, bool] = {(_OWN, "", "document"): True}
    questions: dict[str, int] = {"": 0}
    for row in rows:
        questions.setdefault(row["question"], len(questions))
        for column, value in _cells(row):
            has_value[column] = has_value.get(column, False) or value is not None
    parents = {(*column[:2], column[2].rpartition(".")[0]) for column in has_value}
    kept = [column for column in has_value if has_value[column] or column not in parents]
    return sorted(kept, key=lambda column: (column[0], questions[column[1]]))


def _distinct(columns: list[_Column]) -> list[str]:
    """Where two want one name, a question has it before a carried column."""
    names: dict[_Column, str] = {}
    taken = set()
    for column in sorted(columns, key=lambda column: column[0] == _CARRIED):
        name = column[2]
        while name in taken:
            name += " (input)" if column[0] == _CARRIED else " (answer)"
        taken.add(name)
        names[column] = name
    return [names[column] for column in columns]


def _wide_lines(rows: Iterable[Row], columns: list[_Column]) -> Iterator[list[Any]]:
    """A document's rows may lie far apart, so they are gathered on the disk."""
    places = {column: at for at, column in enumerate(columns)}
    with scratch_table("lines (key TEXT PRIMARY KEY, number INT, cells TEXT)") as table:
        for number, row in enumerate(rows):
            key = document_key(row)
            found = table.execute("SELECT number, cells FROM lines WHERE key = ?", (key,)).fetchone()
            line = json.loads(found[1]) if found else [None] * len(columns)
            for column, value in _cells(row):
                if column in places:
                    line[places[column]] = value
            values = key, found[0] if found else number, json.dumps(line)
            table.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?)", values)
        for (cells,) in table.execute("SELECT cells FROM lines ORDER BY number"):
            yield json.loads(cells)
