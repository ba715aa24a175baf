"""Files that appear whole or not at all, written by one process at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_SUFFIX = ".partial"


@dataclass(frozen=True, slots=True)
class Draft:
    """Write to `path`, then publish."""

    path: Path
    target: Path
    descriptor: int

    def publish(self) -> None:
        os.fsync(self.descriptor)
        self.path.replace(self.target)


@contextmanager
def claim(target: Path) -> Iterator[Draft]:
    """Waits for any other writer of `target`, and removes the draft unless it is published.

    The draft is its own lock. The kernel frees that when a process dies, and the next writer reuses the file.
    """
    path = target.with_name(target.name + _SUFFIX)
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _names(path, file.fileno()):
                continue  # the writer that we waited for published or removed it
            try:
                file.truncate(0)
                yield Draft(path, target, file.fileno())
            finally:
                if _names(path, file.fileno()):
                    path.unlink()
            return


def remove_abandoned_drafts(folder: Path) -> None:
    """Clears what killed writers left in the subfolders of `folder`."""
    for path in folder.glob(f"*/*{_SUFFIX}"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _names(path, file.fileno()):
                path.unlink()


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
