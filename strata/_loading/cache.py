"""strata's own cache: conversions, and lists of what was downloaded."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strata._errors import ModelFileError
from strata._events import Progress
from strata._hub import snapshots
from strata._hub.repository import Repository
from strata._support import host
from strata._support.atomic import claim, remove_abandoned_drafts
from strata._support.folders import cache_home

_VERSION = 1  # raise it when `convert` starts to write something else for the same checkpoint
_DIGEST_LENGTH = 16  # hex digits, which are 64 bits: ample for the files of one cache
_LONGEST_NAME = 64  # characters, so that a folder's name stays within what file systems allow
_CANNOT_WRITE = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.EEXIST,
)

Callback = Callable[[Progress], object]


def root() -> Path:
    folder = cache_home() / f"models-v{_VERSION}"
    remove_abandoned_drafts(folder)
    return folder


def hub_folder(repository: str) -> Path:
    return root() / repository.replace("/", "--")


def conversion_folder(name: str, origin: object) -> Path:
    return root() / f"{name[:_LONGEST_NAME]}-{digest(origin)}"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGEST_LENGTH]


def made_once(target: Path, write: Callable[[Path], object]) -> Path:
    if not target.exists():
        with _writing(target.parent), claim(target, private=False) as draft:
            if not target.exists():
                write(draft.path)
                draft.publish()
    return target


def converted(name: str, origin: object, sources: Iterable[Path], write: Callable[[Path], object]) -> Path:
    """The one conversion kept for `origin`. It is named for its sources' state, so a change is a miss."""
    try:
        files = {path: path.stat() for path in sources}
    except OSError as error:
        raise ModelFileError(f"{error.filename}: cannot be read: {error.strerror}") from error
    states = [(path.name, file.st_size, file.st_mtime_ns, file.st_ino) for path, file in files.items()]
    folder = conversion_folder(name, origin)

    def replace(path: Path) -> None:
        write(path)
        for stale in folder.glob("*.gguf"):
            host.files.remove(stale)

    return made_once(folder / f"{digest(states)}.gguf", replace)


def download(repository: Repository, names: Sequence[str], record: Path, progress: Callback) -> Path:
    """Returns the first. They stay in the hub's cache, and `record` lists them so that it is asked once."""
    snapshot = repository.download(names, progress)
    snapshots.protect(snapshot)
    note([snapshot / name for name in names], record)
    return snapshot / names[0]


def note(paths: Sequence[Path], record: Path) -> None:
    with _writing(record.parent), claim(record, private=False) as draft:
        draft.path.write_bytes(b"\n".join(map(os.fsencode, paths)))
        draft.publish()


def listed(record: Path) -> list[Path]:
    try:
        return [Path(os.fsdecode(line)) for line in record.read_bytes().splitlines()]
    except OSError:
        return []


def recall(record: Path) -> Path | None:
    paths = listed(record)
    if not paths or not all(path.exists() for path in paths):
        return None
    if snapshot := snapshots.snapshot_of(paths[0]):  # release 0.1.0 left its downloads unprotected
        snapshots.protect(snapshot)
    return paths[0]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise  # such as a TimeoutError from the callback
        raise ModelFileError(
            f"{folder}: cannot write to the cache ({error}); XDG_CACHE_HOME moves it"
        ) from error
