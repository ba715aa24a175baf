"""A private file that one process at a time appends to."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from strata._support.atomic import claim, draft_path, is_named
from strata._support.host import files


class AppendOnlyFile:
    """It is locked until it is closed. Opening one that is locked raises `BlockingIOError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _open_locked(path)

    def close(self) -> None:
        self._file.close()

    def lines(self) -> Iterator[bytes]:
        with files.open_shared(self._path) as file:
            yield from file

    def read(self, start: int, size: int) -> bytes:
        return files.read_at(self._file, start, size)

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def append(self, data: bytes) -> int:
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

    def replace(self, pieces: Iterable[bytes]) -> None:
        """The last write: it changes the whole file at once. `pieces` may read the old contents."""
        with claim(self._path, private=True) as draft:
            with draft.path.open("wb") as file:
                file.writelines(pieces)
            draft.publish()
            # A duplicate shares the draft's lock, so at no moment is the name unlocked.
            os.dup2(draft.file.fileno(), self._file.fileno(), inheritable=False)


def _open_locked(path: Path) -> BinaryIO:
    files.recover(draft_path(path), path)
    while True:
        with ExitStack() as stack:
            file = stack.enter_context(files.open_shared(path, "a+b", private=True, buffering=0))
            if not files.lock(file, wait=False):
                raise BlockingIOError(f"{path} is locked")
            if is_named(file, path):  # or its last holder has just replaced it
                stack.pop_all()
                return file
