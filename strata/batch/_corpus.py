"""A job's documents, as a stream."""

import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from strata.batch._documents import Document, Files, Sources, Unreadable
from strata.batch._extraction import Extractor
from strata.batch._formats.tables import Record, is_table
from strata.batch._paths import expand
from strata.batch._scratch import scratch_key, scratch_table

Item = Document | Unreadable


class Corpus:
    """Paths that are known at the start are checked then. `ignored` are the job's own files."""

    def __init__(self, sources: Sources, ignored: Collection[Path] = ()) -> None:
        single = isinstance(sources, Document | Files | str | os.PathLike)
        if not single and (isinstance(sources, Mapping | bytes) or not isinstance(sources, Iterable)):
            raise TypeError(f"documents must be paths or Documents, not {type(sources).__name__}")
        self._sources: Iterable[Any] = [sources] if single else sources  # type: ignore[assignment]
        self._ignored = set(map(os.path.realpath, ignored))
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
        with closing(self._entries()) as entries:
            return sum(1 if isinstance(entry, Document) else _count(*entry) for entry in entries)

    def read(self, on_file: Callable[[str], None] = lambda path: None) -> Generator[Item, None, None]:
        """Each item has an id of its own. An exact repeat is dropped."""
        with scratch_table("seen (id BLOB, text BLOB, PRIMARY KEY (id, text))") as table:
            for item, origin in self._items(on_file):
                content = item.text if isinstance(item, Document) else item.error
                id = scratch_key(item.id)
                text = scratch_key(content)
                if table.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (id, text)).rowcount:
                    (copies,) = table.execute("SELECT count(*) FROM seen WHERE id = ?", (id,)).fetchone()
                    yield item if copies == 1 else _namesake(item, copies, origin)

    def _entries(self) -> Generator[Document | tuple[Path, Extractor], None, None]:
        with ExitStack() as stack:
            settings = None
            extractor = None
            for source in map(_checked, self._sources):
                if isinstance(source, Document):
                    yield source
                    continue
                if extractor is None or source._settings != settings:
                    stack.close()
                    settings = source._settings
                    extractor = stack.enter_context(closing(Extractor(settings)))
                for name in source._paths:
                    for path in expand(name):
                        if os.path.realpath(path) not in self._ignored:
                            yield path, extractor

    def _items(self, on_file: Callable[[str], None]) -> Iterator[tuple[Item, str | None]]:
        with closing(self._entries()) as entries:
            for entry in entries:
                if isinstance(entry, Document):
                    yield _vetted(entry, None), None
                else:
                    on_file(origin := str(entry[0]))
                    yield from ((item, origin) for item in _file_items(*entry))


def _count(path: Path, extractor: Extractor) -> int:
    return max(1, sum(1 for _ in extractor.read(path))) if is_table(path) else 1


def _file_items(path: Path, extractor: Extractor) -> Iterator[Item]:
    origin = str(path)
    number = 0
    for number, record in enumerate(extractor.read(path), 1):
        yield _item(record, f"{origin}:{number}" if is_table(path) else origin, origin)
    if not number:
        yield Unreadable(origin, "the file has no rows", origin)


def _checked(source: object) -> Document | Files:
    if isinstance(source, Document | Files):
        return source
    if isinstance(source, str | os.PathLike):
        return Files(source)
    raise TypeError(f"each of documents must be a path, Files or a Document, not {source!r:.60}")


def _item(record: Record, place: str, origin: str) -> Item:
    if record.error:
        return Unreadable(record.id or place, record.error, origin)
    text = record.text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").strip()
    return _vetted(Document(record.id or place, text), origin)


def _vetted(document: Document, origin: str | None) -> Item:
    if not document.text.strip():
        return Unreadable(document.id, "the document is empty", origin)
    try:
        document.text.encode()
    except UnicodeEncodeError as error:
        return Unreadable(document.id, f"character {error.start} is half of a surrogate pair", origin)
    return document


def _namesake(item: Item, number: int, origin: str | None) -> Unreadable:
    return Unreadable(
        f"{item.id} (duplicate {number})", f"an earlier document has the id {item.id!r}", origin
    )
