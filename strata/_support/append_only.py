"""A private file that one process at a time appends to."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from strata._support.atomic import claim
from strata._support.locks import is_named, lock
from strata._support.permissions import private_opener


class AppendOnlyFile:
    """It is locked until it is closed. Opening one that is locked raises `BlockingIOError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _open_locked(path)

    def close(self) -> None:
        self._file.close()

    def lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from file

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)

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
    while True:
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "a+b", buffering=0, opener=private_opener))
            if not lock(file, wait=False):
                raise BlockingIOError(f"{path} is locked")
            if is_named(file, path):  # or its last holder has just replaced it
                stack.pop_all()
                return file
