"""A job's documents, as a stream."""

import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata.batch import _frames
from strata.batch._documents import Document, Files, Sources, Table
from strata.batch._extraction import Extractor
from strata.batch._fingerprints import digest, file_digest
from strata.batch._formats.columns import Columns, record_of
from strata.batch._formats.files import may_be_table
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError
from strata.batch._paths import absolute, expand
from strata.batch._scratch import scratch_key, scratch_table


@dataclass(frozen=True, slots=True)
class Item:
    """A document, or the error that stands in its place.

    Attributes:
        id: what the rows call it.
        key: what it is known by from run to run.
        path: its file as the user spelled it, and `source` in full. `file` is a digest of the bytes.
    """

    id: str
    key: str
    record: Record
    path: str = ""
    source: str | None = None
    file: str | None = None


def key_of(source: str | None, name: str = "") -> str:
    """`name` tells apart the documents of one source."""
    return digest(source, name)


def read(path: str | os.PathLike[str] | Files) -> str:
    """The text that the model gets for a file. Several documents each come under a line with their id.

    Raises:
        ValueError: a job would give error rows for it.
    """
    with closing(Corpus(path).read()) as found:
        items = list(found)
    for item in items:
        if item.record.error:
            raise ValueError(f"{item.id}: {item.record.error}")
    if len(items) == 1:
        return items[0].record.text
    return "\n\n".join(map(headed, items))


def headed(item: Item) -> str:
    return f"==> {item.id} <==\n{item.record.text}"


class Corpus:
    """Paths that are known at the start are checked then.

    Args:
        ignored: the job's own files.
        asked: the names that questions have in braces.
    """

    def __init__(self, sources: Sources, ignored: Collection[Path] = (), asked: Sequence[str] = ()) -> None:
        single = isinstance(sources, Document | Files | Table | str | os.PathLike) or _frames.is_table(
            sources
        )
        if not single and (isinstance(sources, Mapping | bytes) or not isinstance(sources, Iterable)):
            raise TypeError(f"documents must be paths or Documents or tables, not {type(sources).__name__}")
        self._sources: Iterable[Any] = [sources] if single else sources  # type: ignore[assignment]
        self._ignored = set(map(os.path.realpath, ignored))
        self._asked = list(asked)
        self.folders: set[str] = set()  # those that files have been looked for in, so far
        self._known = isinstance(self._sources, list | tuple | set | frozenset)
        if self._known:
            self._check_paths()

    def _check_paths(self) -> None:
        for source in map(_checked, self._sources):
            if isinstance(source, Files):
                for name in source._paths:
                    next(expand(name))

    def count(self) -> int | None:
        """None if only reading the documents would tell, and they can be read only once."""
        if not self._known:
            return None
        total = 0
        with closing(self._entries()) as entries:
            for entry in entries:
                if isinstance(entry, Table):
                    if not isinstance(entry._table, Sized):
                        return None
                    total += len(entry._table)
                elif isinstance(entry, Document) or not may_be_table(entry[0]):
                    total += 1
                else:
                    total += sum(1 for _ in entry[1].read(entry[0]))
        return total

    def read(self, tower: str | None = None) -> Generator[Item, None, None]:
        """Each item has a key of its own. An exact repeat is dropped. `tower` is that of an `Identity`."""
        with scratch_table("seen (key TEXT, content BLOB, PRIMARY KEY (key, content))") as table:
            for item in self._items(tower):
                record = item.record
                content = scratch_key(repr((record.text, record.error, record.values)))
                if table.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (item.key, content)).rowcount:
                    (copies,) = table.execute(
                        "SELECT count(*) FROM seen WHERE key = ?", (item.key,)
                    ).fetchone()
                    yield item if copies == 1 else _namesake(item, copies)

    def _entries(
        self, tower: str | None = None
    ) -> Generator[Document | Table | tuple[Path, Extractor], None, None]:
        with ExitStack() as stack:
            settings = None
            extractor = None
            for source in map(_checked, self._sources):
                if not isinstance(source, Files):
                    yield source
                    continue
                if extractor is None or source._settings != settings:
                    stack.close()
                    settings = source._settings
                    for_job = {"asked": self._asked, "tower": tower}
                    extractor = stack.enter_context(closing(Extractor(settings | for_job)))
                for name in source._paths:
                    if os.path.isdir(name):
                        self.folders.add(os.path.realpath(name))
                    for path in expand(name):
                        self.folders.add(os.path.realpath(path.parent))
                        if os.path.realpath(path) not in self._ignored:
                            yield path, extractor

    def _items(self, tower: str | None) -> Iterator[Item]:
        with closing(self._entries(tower)) as entries:
            for entry in entries:
                if isinstance(entry, Document):
                    yield Item(entry.id, key_of(None, entry.id), _vetted(Record(entry.text)))
                elif isinstance(entry, Table):
                    yield from _table_items(entry, self._asked)
                else:
                    yield from _file_items(*entry)


def _file_items(path: Path, extractor: Extractor) -> Iterator[Item]:
    source = absolute(path)
    file = file_digest(source)
    name = path.as_posix()
    for record in extractor.read(path):
        record.text = record.text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").strip()
        place = "" if record.number is None else f":{record.number}"
        key = key_of(source, f"={record.id}" if record.id else place)
        yield Item(record.id or f"{name}{place}", key, _vetted(record), name, source, file)


def _table_items(table: Table, asked: Sequence[str]) -> Iterator[Item]:
    """A table in memory has no name, and the next may have the same ids. So its content is in the key."""
    columns = Columns(table._text_columns, table._id_column, asked)
    for number, (label, fields) in enumerate(_frames.rows(table._table)):
        try:
            if number == 0:
                columns.locate(list(map(str, fields)))
        except FormatError as error:
            raise ValueError(str(error).replace("Files(", "Table(table, ")) from None
        try:
            record = record_of(fields, columns)
        except FormatError as error:
            record = Record(error=str(error))
        id = record.id or label
        yield Item(id, digest(id, record.text, record.values), _vetted(record))


def _checked(source: object) -> Document | Files | Table:
    if isinstance(source, Document | Files | Table):
        return source
    if isinstance(source, str | os.PathLike):
        return Files(source)
    if _frames.is_table(source):
        return Table(source)
    raise TypeError(f"each of documents must be a path, Files, a table or a Document, not {source!r:.60}")


def _vetted(record: Record) -> Record:
    if record.error:
        return record
    if not record.text.strip() and not (record.needs_no_text and any(map(str.strip, record.values.values()))):
        return replace(record, error="the document is empty")
    try:
        for text in (record.text, *record.values.values()):
            text.encode()
    except UnicodeEncodeError as error:
        return replace(record, error=f"character {error.start} is half of a surrogate pair")
    return record


def _namesake(item: Item, number: int) -> Item:
    record = replace(item.record, error=f"an earlier document has the id {item.id!r}")
    return replace(item, id=f"{item.id} (duplicate {number})", key=digest(item.key, number), record=record)
