"""The JSON files of a Hugging Face folder."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata._errors import ModelFileError

LARGEST_COUNT = (1 << 32) - 1  # counts are written in 32 bits


@dataclass(frozen=True)
class Settings:
    """A JSON object whose errors name the file and the key. A null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise ModelFileError(f"{path}: not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelFileError(f"{path}: not a JSON object")
        return cls(path, values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= LARGEST_COUNT:
            raise self.error(f"{key} should be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} should be a positive number, not {value!r}")
        return float(value)

    def section(self, key: str) -> "Settings":
        """This object, with the keys of the one nested at `key` laid over it."""
        nested = self.get(key, {})
        if not isinstance(nested, dict):
            raise self.error(f"{key} should be an object, not {nested!r}")
        return Settings(self.path, {**self.values, **nested})

    def require(self, **supported: Any) -> None:
        """Refuses settings that GGUF has no key for, unless they have the value that readers assume."""
        for key, expected in supported.items():
            if self.get(key, expected) != expected:
                raise self.error(f"{key} is {self.values[key]!r}, and only {expected!r} can be converted")

    def error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {cause}")


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    return data


def refuse_lfs_pointer(path: Path, opening: bytes) -> None:
    if opening.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path}: a Git LFS pointer: fetch the real file with `git lfs pull`")
