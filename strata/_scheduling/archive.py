"""The prefixes in a `cache_dir`. docs/sessions.md has the format."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata._binding.engine import Engine, Sequence, Tokens
from strata._errors import BackendError, OutOfMemoryError, SessionFileError
from strata._scheduling.entries import shared_length
from strata._support import host
from strata._support.atomic import remove_abandoned_drafts
from strata._support.checked_file import read_file, write_file

logger = logging.getLogger("strata")
PREFIX = b"STRATApx"


class DiskArchive:
    """Prefixes that outlive the process. It is only a cache, so a file that gives trouble is skipped."""

    SHORTEST = 128  # tokens; a shorter prefix is read about as fast as it is loaded

    def __init__(self, root: Path, limit: int, owner: str, engine: Engine) -> None:
        self._root, self._limit, self._engine = root / "prefixes", limit, engine
        self._folder = self._root / f"{owner}-{engine.page_bytes}-{engine.recurrent_bytes}"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_abandoned_drafts(self._root)
        self._index: dict[Path, tuple[Tokens, int]] = {}  # each file's tokens, and the fewest that it serves
        for path in self._folder.glob("*.prefix"):
            with suppress(SessionFileError, KeyError, TypeError, ValueError, OverflowError):
                description, _ = read_file(path, PREFIX, with_state=False)
                self._index[path] = (
                    np.array(description["tokens"], np.int32).ravel(),
                    int(description["floor"]),
                )

    def get(self, prompt: Tokens, longer_than: int) -> Sequence | None:
        lengths = {path: shared_length(tokens, prompt) for path, (tokens, _) in self._index.items()}
        for path in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[path] < max(longer_than + self.SHORTEST, self._index[path][1]):
                continue
            try:
                state = read_file(path, PREFIX)[1]
                sequence = self._engine.restore(np.empty(0, np.uint8) if state is None else state)
                if sequence.floor <= shared_length(sequence.tokens(), prompt):
                    with suppress(OSError):
                        os.utime(path)
                    return sequence
            except OutOfMemoryError:
                return None
            except (SessionFileError, ValueError) as error:
                logger.warning("a cached prefix is dropped: %s", error)
            self._remove(path)
        return None

    def put(self, sequence: Sequence) -> None:
        tokens, floor = sequence.tokens(), sequence.floor
        if len(tokens) < self.SHORTEST or self._engine.bytes_for(len(tokens)) > self._limit:
            return
        shared = {
            path: (shared_length(old, tokens), old, lowest) for path, (old, lowest) in self._index.items()
        }
        if any(length == len(tokens) and lowest <= floor for length, _, lowest in shared.values()):
            return
        path = self._folder / f"{hashlib.sha256(tokens.data).hexdigest()[:32]}.prefix"
        try:
            write_file(path, PREFIX, {"tokens": tokens.tolist(), "floor": floor}, sequence.export())
            for other, (length, old, lowest) in shared.items():
                if other != path and length == len(old) and floor <= lowest:
                    self._remove(other)
            self._index[path] = tokens, floor
            self._trim()
        except (OSError, MemoryError, BackendError, OutOfMemoryError) as error:
            logger.warning("a prefix could not be cached: %s", error)

    def distrust(self, tokens: Tokens) -> None:
        for path, (old, _) in list(self._index.items()):
            if shared_length(old, tokens) >= min(len(old), len(tokens)):
                self._remove(path)

    def clear(self) -> None:
        """Other processes' files for this model go too. A file that cannot be deleted is an error."""
        self._index.clear()
        for path in self._folder.glob("*.prefix"):
            host.files.remove(path)

    def _remove(self, path: Path) -> None:
        self._index.pop(path, None)
        with suppress(OSError):
            host.files.remove(path)

    def _trim(self) -> None:
        """The limit covers every model's files, and the least recently used go first."""
        files = {path: path.stat() for path in self._root.glob("*/*.prefix")}
        total = sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if total > self._limit:
                total -= files[path].st_size
                self._remove(path)
