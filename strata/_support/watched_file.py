"""Notices when a file under a loaded model changes."""

import os
import threading
import zlib
from pathlib import Path
from typing import BinaryIO

from strata._errors import ModelFileError
from strata._support.host import files

# A file's sample is this many blocks, evenly spaced: 16 MiB, which is read in milliseconds.
_BLOCKS = 256
_BLOCK_BYTES = 64 << 10


class WatchedFile:
    """It follows the file itself, whatever becomes of its name."""

    def __init__(self, path: Path) -> None:
        self._file: BinaryIO | None = None
        self._path = path
        self._process = os.getpid()
        self._lock = threading.RLock()  # a check must not read a descriptor that `close` has given back
        try:
            self._file = files.open_shared(path, buffering=0)
            self._opened = os.fstat(self._file.fileno())
            self._sample = self._read_sample(self._file)
        except OSError as error:
            raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error
        self._verified = _stamp(self._opened)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if os.getpid() != self._process:  # after os.fork the lock may be held for good
            return
        with self._lock:
            file = self._file
            self._file = None
            if file is not None:
                file.close()

    def check_name(self) -> None:
        """For after loading, which opens the file by name: that must have meant this file throughout."""
        if not self._path.exists() or not os.path.samestat(self._path.stat(), self._opened):
            raise ModelFileError(f"{self._path}: it was replaced while it was loading: open the Model again")

    def check_content(self) -> None:
        """Mapped weights change with their file, and touching a part that it has lost ends the process."""
        with self._lock:
            if self._file is None:
                return
            now = os.fstat(self._file.fileno())
            if _stamp(now) != self._verified and not self._is_intact(self._file, now):
                raise ModelFileError(f"{self._path}: it was overwritten while in use: open the Model again")
            self._verified = _stamp(now)

    def _is_intact(self, file: BinaryIO, now: os.stat_result) -> bool:
        """A new ctime alone may be a rename or a chmod, or a writer that put the mtime back."""
        was_written = now.st_mtime_ns != self._opened.st_mtime_ns
        sample_is_whole = now.st_size <= _BLOCKS * _BLOCK_BYTES
        if now.st_size != self._opened.st_size or (was_written and not sample_is_whole):
            return False
        return self._read_sample(file) == self._sample

    def _read_sample(self, file: BinaryIO) -> int:
        size = self._opened.st_size
        checksum = 0
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            checksum = zlib.crc32(files.read_at(file, offset, _BLOCK_BYTES), checksum)
        return checksum


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
