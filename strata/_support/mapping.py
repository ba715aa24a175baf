"""Files mapped into memory, read-only."""

import errno
import mmap
import os
from typing import BinaryIO, TypeAlias

Mapped: TypeAlias = mmap.mmap

_POPULATE_READ = 22  # MADV_POPULATE_READ, which Python does not name


def map_file(file: BinaryIO, size: int) -> Mapped:
    """The first `size` bytes, each page of which is read when it is first used."""
    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def map_and_read(file: BinaryIO, size: int) -> Mapped:
    """Reads every page at once: that is faster, and a failing disk is then an error rather than a SIGBUS."""
    mapped = map_file(file, size)
    try:
        mapped.madvise(_POPULATE_READ)
    except OSError as error:
        if error.errno != errno.EINVAL:  # as before Linux 5.14
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from error
    return mapped
