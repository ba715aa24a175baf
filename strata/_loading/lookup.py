"""Finds a model's GGUF file, downloading and converting through a cache when it has to."""

import os
from pathlib import Path

from strata._errors import ModelFileError
from strata._gguf import FORMATS
from strata._hub.names import HubName, files_of, gguf_models, matching, parse_source, visible
from strata._hub.repository import Repository
from strata._loading import cache
from strata._loading.cache import Callback

_DEFAULT_FORMAT = "Q8_0"
_SOURCES = ("*.safetensors", "*.json", "*.model", "*.jinja", "*/*.jinja")


def resolve(source: str | os.PathLike[str], progress: Callback | None = None) -> Path:
    """The GGUF file for a path, a folder, "org/repo" or "org/repo:VARIANT". Cached models need no network."""
    origin = parse_source(source)
    report = progress or (lambda _: None)
    if isinstance(origin, HubName):
        return _from_hub(origin, report)
    return _from_folder(origin, report) if origin.is_dir() else origin


def _from_folder(folder: Path, progress: Callback) -> Path:
    models = gguf_models(visible(folder, "*"))
    if not models and visible(folder, "*.safetensors"):
        return _convert_folder(folder.resolve(), progress)
    models = models or gguf_models(visible(folder, "*/*"))
    if not models:
        raise ModelFileError(f"{folder}: the folder holds neither a GGUF model nor safetensors")
    if len(models) > 1:
        raise ModelFileError(f"{folder}: the folder holds several models; open one of {', '.join(models)}")
    return folder / models[0]


def _convert_folder(folder: Path, progress: Callback) -> Path:
    def write(out: Path) -> None:
        from strata._convert.model import write_converted

        write_converted(folder, out, folder.name, FORMATS[_DEFAULT_FORMAT], progress)

    sources = [folder / name for pattern in _SOURCES for name in visible(folder, pattern)]
    return cache.converted(folder.name, str(folder), sources, write)


def _from_hub(name: HubName, progress: Callback) -> Path:
    folder = cache.hub_folder(name.repository)
    format = (name.variant or _DEFAULT_FORMAT).upper()
    converted = folder / f"{name.name}-{format}.gguf"
    record = folder / f"{name.label}.txt"
    if found := cache.recall(record):
        return found
    if converted.exists():
        return converted

    repository = Repository(name.repository)
    models = gguf_models(repository.files)
    published = matching(models, name.variant) if name.variant else models
    if len(published) == 1:
        return cache.download(repository, files_of(published[0], repository.files), record, progress)
    if any(file.endswith(".safetensors") for file in repository.files) and not (published and name.variant):
        return _convert_repository(repository, format, converted, progress)
    if not models:
        raise repository.error("it holds neither a GGUF model nor safetensors")
    raise name.unclear(published, models)


def _convert_repository(repository: Repository, format: str, target: Path, progress: Callback) -> Path:
    from strata._binding.blocks import WRITABLE
    from strata._convert.model import download_checkpoint, write_converted

    if format not in WRITABLE:
        raise repository.error(f"its safetensors can be converted to {', '.join(WRITABLE)}, not {format}")

    def write(out: Path) -> None:
        checkpoint = download_checkpoint(repository, progress)
        write_converted(checkpoint, out, repository.name.partition("/")[2], FORMATS[format], progress)

    return cache.made_once(target, write)
