"""Opening, locking, replacing and protecting files."""

import errno
import mmap
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

assert sys.platform != "win32"

LIBRARY_SUFFIX = ".so"
LOCKING_MODE = "r+b"  # for a file that is opened only to be locked, which NFS wants to be writable
_OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR
_POPULATE_READ = 22  # MADV_POPULATE_READ, which Python does not name


def open_shared(path: Path, mode: str = "rb", *, private: bool = False, buffering: int = -1) -> BinaryIO:
    """Others may rename, replace and remove the file meanwhile.

    A new one that is `private` is so from its first instant, as a later chmod would not evict a reader.
    """
    opener = (lambda name, flags: os.open(name, flags, _OWNER_ONLY)) if private else None
    return cast(BinaryIO, open(path, mode, buffering, opener=opener))


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Any thread may. It need not keep the file's position."""
    return os.pread(file.fileno(), size, start)


def lock(file: BinaryIO, *, wait: bool) -> bool:
    """False if another holds the lock and we were not to wait. It lasts until the file is closed."""
    from filelock import lock_descriptor  # here, since it takes 25 ms to import

    return lock_descriptor(file.fileno(), blocking=wait)


def replace(new: Path, target: Path) -> None:
    """Those who have the old file open keep it."""
    new.replace(target)


def recover(new: Path, target: Path) -> None:
    """Undoes a `replace` whose process was killed halfway. Here it is one step."""


def remove(path: Path) -> None:
    """Frees the name at once, even if the file is open. It need not exist."""
    path.unlink(missing_ok=True)


def extend_with_hole(path: Path, size: int) -> None:
    os.truncate(path, size)


def copy_permissions(old: Path, new: Path) -> None:
    """Opens `new`, which is private, to those who could use `old`. What cannot be copied stays closed."""
    with suppress(OSError):  # there may be no old file, and some file systems have no owners or modes
        wanted = old.stat()
        new.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)
        # Before the group's bits, which must not be given to some other group.
        if new.stat().st_gid != wanted.st_gid:
            os.chown(new, -1, wanted.st_gid)
        shutil.copystat(old, new)  # unlike copymode, it brings the access control list, but also the times
        os.utime(new)
        os.chown(new, wanted.st_uid, -1)  # root may be writing another user's file


def read_whole(file: BinaryIO, size: int) -> mmap.mmap | bytes:
    """Reads every page at once: that is faster, and a failing disk is then an error rather than a SIGBUS."""
    mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    try:
        mapped.madvise(_POPULATE_READ)
    except OSError as error:
        if error.errno != errno.EINVAL:  # as before Linux 5.14
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from error
    return mapped
