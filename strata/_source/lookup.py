"""Finds a model's GGUF file, downloading and converting through a cache when it has to."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strata._errors import ModelFileError
from strata._events import Progress
from strata._gguf import FORMATS
from strata._source.atomic import claim, remove_abandoned_drafts
from strata._source.hub import Repository
from strata._source.names import HubName, files_of, gguf_models, matching, parse_source

_CACHE_VERSION = 1  # raise it when `convert` starts to write something else for the same checkpoint
_DEFAULT_FORMAT = "Q8_0"
_SOURCES = ("*.safetensors", "*.json", "*.model", "*.jinja", "*/*.jinja")
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)

Callback = Callable[[Progress], object]


def resolve(source: str | os.PathLike[str], progress: Callback | None = None) -> Path:
    """The GGUF file for a path, a folder, "org/repo" or "org/repo:VARIANT". Cached models need no network."""
    origin = parse_source(source)
    report = progress or (lambda _: None)
    if isinstance(origin, HubName):
        return _from_hub(origin, report)
    return _from_folder(origin, report) if origin.is_dir() else origin


def _from_folder(folder: Path, progress: Callback) -> Path:
    models = gguf_models(_visible(folder, "*"))
    if not models and _visible(folder, "*.safetensors"):
        return _convert_folder(folder.resolve(), progress)
    models = models or gguf_models(_visible(folder, "*/*"))
    if not models:
        raise ModelFileError(f"{folder}: the folder holds neither a GGUF model nor safetensors")
    if len(models) > 1:
        raise ModelFileError(f"{folder}: the folder holds several models; open one of {', '.join(models)}")
    return folder / models[0]


def _visible(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return sorted(name for name in names if "/." not in f"/{name}")


def _convert_folder(folder: Path, progress: Callback) -> Path:
    """The result is named for the state of its sources, so a change is a miss."""
    try:
        files = {name: (folder / name).stat() for pattern in _SOURCES for name in _visible(folder, pattern)}
    except OSError as error:
        raise ModelFileError(f"{error.filename}: cannot be read: {error.strerror}") from error
    states = [(name, file.st_size, file.st_mtime_ns, file.st_ino) for name, file in files.items()]
    target = _cache() / f"{folder.name[:64]}-{_digest(str(folder))}" / f"{_digest(states)}.gguf"
    if target.exists():
        return target

    from strata.quant._convert import write_converted

    with _writing(target.parent), claim(target) as draft:
        if not target.exists():
            write_converted(folder, draft.path, folder.name, FORMATS[_DEFAULT_FORMAT], progress)
            for stale in target.parent.glob("*.gguf"):
                stale.unlink(missing_ok=True)
            draft.publish()
    return target


def _from_hub(name: HubName, progress: Callback) -> Path:
    folder = _cache() / name.repository.replace("/", "--")
    format = (name.variant or _DEFAULT_FORMAT).upper()
    converted = folder / f"{name.name}-{format}.gguf"
    # Downloads stay in the hub's cache. This lists them, so that the hub is asked only once.
    record = folder / f"{name.variant or 'default'}.txt".replace("/", "--").lower()
    if found := _recall(record):
        return found
    if converted.exists():
        return converted

    repository = Repository(name.repository)
    models = gguf_models(repository.files)
    published = matching(models, name.variant) if name.variant else models
    if len(published) == 1:
        return _download(repository, published[0], record, progress)
    if any(file.endswith(".safetensors") for file in repository.files) and not (published and name.variant):
        return _convert_repository(repository, format, converted, progress)
    if not models:
        raise repository.error("it holds neither a GGUF model nor safetensors")
    problem = "several files match" if published else f"no file matches {name.variant!r}"
    choices = ", ".join(published or models)
    raise repository.error(f'{problem}; name one as "{name.repository}:VARIANT" from {choices}')


def _download(repository: Repository, model: str, record: Path, progress: Callback) -> Path:
    names = files_of(model, repository.files)
    snapshot = repository.download(names, progress).absolute()
    with _writing(record.parent), claim(record) as draft:
        draft.path.write_bytes(b"\n".join(os.fsencode(snapshot / name) for name in names))
        draft.publish()
    return snapshot / model


def _convert_repository(repository: Repository, format: str, target: Path, progress: Callback) -> Path:
    from strata.quant._blocks import WRITABLE
    from strata.quant._convert import download_checkpoint, write_converted

    if format not in WRITABLE:
        raise repository.error(f"its safetensors can be converted to {', '.join(WRITABLE)}, not {format}")
    with _writing(target.parent), claim(target) as draft:
        if not target.exists():
            checkpoint = download_checkpoint(repository, progress)
            write_converted(
                checkpoint, draft.path, repository.name.partition("/")[2], FORMATS[format], progress
            )
            draft.publish()
    return target


def _recall(record: Path) -> Path | None:
    try:
        paths = [Path(os.fsdecode(line)) for line in record.read_bytes().splitlines()]
    except OSError:
        return None
    return paths[0] if paths and all(path.exists() for path in paths) else None


def _cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    root = (
        (Path(home) if os.path.isabs(home) else Path.home() / ".cache")
        / "strata"
        / f"models-v{_CACHE_VERSION}"
    )
    remove_abandoned_drafts(root)
    return root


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


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
