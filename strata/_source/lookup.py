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
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")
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
    def files(pattern: str) -> list[str]:
        found = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
        return [name for name in found if not name.startswith(".") and "/." not in name]

    models = gguf_models(files("*"))
    if not models and files("*.safetensors"):
        return _converted(
            folder, [n for n in files("*") + files("*/*.jinja") if n.endswith(_CHECKPOINT_SUFFIXES)], progress
        )
    models = models or gguf_models(files("*/*"))
    if not models:
        raise ModelFileError(f"{folder}: the folder holds neither a GGUF model nor safetensors")
    if len(models) > 1:
        raise ModelFileError(f"{folder}: the folder holds several models; open one of {', '.join(models)}")
    return folder / models[0]


def _converted(folder: Path, files: list[str], progress: Callback) -> Path:
    """The file is named for the state of its sources, so a change is a miss."""
    folder = folder.resolve()
    try:
        states = [
            (name, (s := (folder / name).stat()).st_size, s.st_mtime_ns, s.st_ino) for name in sorted(files)
        ]
    except OSError as error:
        raise ModelFileError(f"{error.filename}: cannot be read: {error.strerror}") from error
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
    """An entry lists the files that a name stood for, so that the hub is asked only once."""
    variant = (name.variant or "default").replace("/", "--")
    entry = _cache() / name.repository.replace("/", "--") / f"{variant}.txt"
    if found := _recall(entry):
        return found
    repository = Repository(name.repository)
    models = gguf_models(repository.files)
    # A named variant is taken from the publisher where they have it. Otherwise ambiguity favours safetensors.
    published = matching(models, name.variant) if name.variant else models
    convertible = any(file.endswith(".safetensors") for file in repository.files)
    with _writing(entry.parent), claim(entry) as draft:
        if found := _recall(entry):
            return found
        if len(published) == 1:
            names = files_of(published[0], repository.files)
            folder = repository.download(names, progress)
            paths = [folder / file for file in names]
        elif convertible and not (published and name.variant):
            paths = [_convert_repository(repository, name, entry.parent, progress)]
        elif models:
            problem = "several files match" if published else f"no file matches {name.variant!r}"
            choices = ", ".join(published or models)
            raise repository.error(f'{problem}; name one as "{name.repository}:VARIANT" from {choices}')
        else:
            raise repository.error("it holds neither a GGUF model nor safetensors")
        draft.path.write_bytes(b"\n".join(map(os.fsencode, paths)))
        draft.publish()
    return paths[0]


def _convert_repository(repository: Repository, name: HubName, folder: Path, progress: Callback) -> Path:
    from strata.quant._blocks import WRITABLE
    from strata.quant._convert import download_checkpoint, write_converted

    format = (name.variant or _DEFAULT_FORMAT).upper()
    if format not in WRITABLE:
        raise repository.error(
            f"its safetensors can be converted to {', '.join(WRITABLE)}, not {name.variant}"
        )
    target = folder / f"{name.name}-{format}.gguf"
    with claim(target) as draft:
        if not target.exists():
            checkpoint = download_checkpoint(repository, progress)
            write_converted(checkpoint, draft.path, name.name, FORMATS[format], progress)
            draft.publish()
    return target


def _recall(entry: Path) -> Path | None:
    try:
        paths = [Path(os.fsdecode(line)) for line in entry.read_bytes().splitlines()]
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
