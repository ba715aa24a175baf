"""Where strata keeps its files, and whether they fit there."""

import os
import shutil
from pathlib import Path

from strata._support.sizes import show_bytes


def cache_home() -> Path:
    """XDG_CACHE_HOME moves it on Windows too, as it does the hub's."""
    if os.path.isabs(moved := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(moved, "strata")
    from platformdirs import user_cache_path  # here, so that importing strata stays quick

    return user_cache_path("strata", appauthor=False)


def lack_of_room(folder: Path, needed: int) -> str | None:
    """Words for an error, if the disk of `folder`, which need not exist yet, has fewer bytes free."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    usage = shutil.disk_usage(existing)
    if needed <= usage.free or not usage.total:  # some network file systems report no size
        return None
    return f"needs {show_bytes(needed)}, and the disk of {folder} has {show_bytes(usage.free)} free"
