"""Locks on open files. The kernel frees one when its file is closed or its process dies."""

import os
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor


def lock(file: BinaryIO, *, wait: bool) -> bool:
    """False if another holds the lock and we were not to wait."""
    return lock_descriptor(file.fileno(), blocking=wait)


def is_named(file: BinaryIO, path: Path) -> bool:
    """Ask once the lock is taken: its last holder may have renamed, replaced or removed the file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False
