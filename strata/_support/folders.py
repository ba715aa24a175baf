"""Where strata keeps its files."""

import os
from pathlib import Path


def cache_home() -> Path:
    named = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(named) if os.path.isabs(named) else Path.home() / ".cache") / "strata"
