"""Files that appear whole or not at all, written by one process at a time."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from strata._support.host import files

_SUFFIX = ".partial"


@dataclass(frozen=True, slots=True)
class Draft:
    """Write to `path`, then publish. `file` holds the lock."""

    path: Path
    target: Path
    file: BinaryIO

    def publish(self) -> None:
        os.fsync(self.file.fileno())
        files.copy_permissions(self.target, self.path)
        files.replace(self.path, self.target)


def draft_path(target: Path) -> Path:
    """Beside the file that `target` leads to, since a rename cannot cross file systems."""
    return Path(os.path.realpath(target) + _SUFFIX)


@contextmanager
def claim(target: Path, *, private: bool) -> Iterator[Draft]:
    """Waits for any other writer of `target`, and removes the draft unless it is published.

    A symbolic link is written through, and a file that exists keeps its permissions. A new one is its owner's
    alone if it is `private`, and otherwise is as any new file there.
    """
    replaces = _is_file_to_replace(target)
    path = draft_path(target)
    while True:
        try:
            # Never an old draft, which others may own or have open.
            file = files.open_shared(path, "xb", private=private or replaces)
        except FileExistsError:
            _remove_once_unlocked(path, wait=True)
            continue
        with file:
            files.lock(file, wait=True)
            if not is_named(file, path):
                continue  # before we had locked it, another writer took it for abandoned
            try:
                yield Draft(path, path.with_suffix(""), file)
            finally:
                if is_named(file, path):
                    files.remove(path)
            return


def remove_abandoned_drafts(folder: Path) -> None:
    """Clears what killed writers left in the subfolders of `folder`."""
    for path in folder.glob(f"*/*{_SUFFIX}"):
        with suppress(OSError):
            _remove_once_unlocked(path, wait=False)


def is_named(file: BinaryIO, path: Path) -> bool:
    """Ask once the lock is taken: its last holder may have renamed, replaced or removed the file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _is_file_to_replace(target: Path) -> bool:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(mode):  # the rename would destroy a device or a pipe
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "Not a regular file", str(target))
    return True


def _remove_once_unlocked(path: Path, *, wait: bool) -> None:
    """A live writer keeps its draft locked until that is published or removed."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            raise FileExistsError(errno.EEXIST, "Something that is not a draft is in the way", str(path))
        with files.open_shared(path, files.LOCKING_MODE) as file:
            if files.lock(file, wait=wait) and is_named(file, path):
                files.remove(path)
