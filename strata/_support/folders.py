"""Where strata keeps its files."""

from pathlib import Path

from platformdirs import user_cache_path


def cache_home() -> Path:
    return user_cache_path("strata", appauthor=False)
