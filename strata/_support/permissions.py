"""Who may read the files that strata writes."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

_OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR


def private_opener(path: str, flags: int) -> int:
    """For `open`. A new file is private from its first instant, as a later chmod would not evict a reader."""
    return os.open(path, flags, _OWNER_ONLY)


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
