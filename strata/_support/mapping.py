"""Files mapped into memory, read-only."""

import mmap
from typing import BinaryIO, TypeAlias

Mapped: TypeAlias = mmap.mmap


def map_file(file: BinaryIO, size: int) -> Mapped:
    """The first `size` bytes, each page of which is read when it is first used."""
    return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
