"""Stand-ins for files on the hub, which have their headers and a hole where the weights would be.

They take no room, and whatever reads only headers works on them as on the real files.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strata._errors import ModelFileError
from strata._gguf.header import holds_header
from strata._hub.repository import Repository
from strata._support.host import files

_FIRST_BYTES = 64 << 10  # enough for any header without a vocabulary
_GROWTH = 16  # so that a vocabulary takes two more requests


@contextmanager
def hollow_folder() -> Iterator[Path]:
    """Errors name its files as they are named on the hub."""
    with tempfile.TemporaryDirectory(prefix="strata-") as folder:
        try:
            yield Path(folder)
        except ModelFileError as error:
            raise ModelFileError(_as_on_the_hub(str(error), folder)) from error.__cause__


def _as_on_the_hub(message: str, folder: str) -> str:
    return re.sub(rf"{re.escape(folder + os.sep)}(\S*)", lambda path: path[1].replace(os.sep, "/"), message)


def hollow_ggufs(repository: Repository, names: Sequence[str], folder: Path) -> Path:
    """Returns the first."""
    paths = [_hollow(repository, name, folder, holds_header) for name in names]
    return paths[0]


def hollow_safetensors(repository: Repository, names: Sequence[str], folder: Path) -> list[Path]:
    from strata._convert.checkpoint import holds_safetensors_header, integer_spans

    paths = [_hollow(repository, name, folder, holds_safetensors_header) for name in names]
    for name, path in zip(names, paths, strict=True):
        with path.open("r+b") as file:
            for start, count in integer_spans(path):  # they become metadata
                file.seek(start)
                file.write(repository.read(name, start, count))
    return paths


def _hollow(repository: Repository, name: str, folder: Path, is_enough: Callable[[bytes], bool]) -> Path:
    size = repository.size(name)
    opening = b""
    while len(opening) < size and not (opening and is_enough(opening)):
        end = min(size, max(_FIRST_BYTES, _GROWTH * len(opening)))
        opening += repository.read(name, len(opening), end - len(opening))
    path = folder / repository.name / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(opening)
    files.extend_with_hole(path, size)
    return path
