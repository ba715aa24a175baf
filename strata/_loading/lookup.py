"""Finds a model's GGUF file, downloading and converting through a cache when it has to."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from strata._errors import ModelFileError
from strata._gguf import FORMATS, open_pack
from strata._hub.names import HubName, files_of, gguf_models, matching, parse_source, visible
from strata._hub.repository import Repository
from strata._loading import cache
from strata._loading.cache import Callback
from strata._loading.hollow import hollow_folder, hollow_ggufs, hollow_safetensors
from strata._loading.variants import unclear_name
from strata._text import Tokenizer
from strata.architectures import _describe

DEFAULT_FORMAT = "Q8_0"
_SOURCES = ("*.safetensors", "*.json", "*.model", "*.jinja", "*/*.jinja", "[0-9]*_*/config.json")


def resolve(
    source: str | os.PathLike[str], progress: Callback | None = None, hollow: Path | None = None
) -> Path:
    """The GGUF file for a path, a folder or a hub name. Cached models need no network.

    With `hollow`, a model that is not cached is not made either: that folder gets a stand-in for it.
    """
    origin = parse_source(source)
    report = progress or (lambda _: None)
    if isinstance(origin, HubName):
        return _from_hub(origin, report, hollow)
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

        write_converted(folder, out, folder.name, FORMATS[DEFAULT_FORMAT], progress)

    return cache.converted(folder.name, str(folder), sources_in(folder), write)


def sources_in(folder: Path) -> list[Path]:
    """The files of a checkpoint that its conversion depends on."""
    return [folder / name for pattern in _SOURCES for name in visible(folder, pattern)]


def checkpoint_record(name: HubName) -> Path:
    """The list of the safetensors that were downloaded for a conversion, and then of their settings."""
    return cache.hub_folder(name.repository) / f"safetensors{name.revision_label}.checkpoint"


def _from_hub(name: HubName, progress: Callback, hollow: Path | None) -> Path:
    folder = cache.hub_folder(name.repository)
    format = (name.variant or DEFAULT_FORMAT).upper()
    converted = folder / f"{name.name}-{format}{name.revision_label}.gguf"
    record = folder / f"{name.label}.txt"
    if found := cache.recall(record):
        return found
    if converted.exists():
        return converted

    repository = Repository(name)
    models = gguf_models(repository.files)
    published = matching(models, name.variant) if name.variant else models
    if len(published) == 1:
        files = files_of(published[0], repository.files)
        if hollow:
            return hollow_ggufs(repository, files, hollow)
        _check_headers(repository, files)
        return cache.download(repository, files, record, progress)
    has_safetensors = any(file.endswith(".safetensors") for file in repository.files)
    if has_safetensors and not (name.variant and (published or "/" in name.variant)):
        return _convert_repository(name, repository, format, converted, progress, hollow)
    if not models:
        raise repository.error(
            "it holds no GGUF model" if has_safetensors else "it holds neither a GGUF model nor safetensors"
        )
    raise unclear_name(name, repository, published, models)


def _check_headers(repository: Repository, files: list[str]) -> None:
    """A model that would be refused costs no long download."""
    if all(map(repository.is_cached, files)):
        return
    with hollow_folder() as folder:
        pack = open_pack(hollow_ggufs(repository, files, folder))
        _describe(replace(pack, head={}) if not pack.is_sidecar else pack, "f16")
        try:
            Tokenizer(pack.metadata)
        except ModelFileError as error:
            raise ModelFileError(f"{pack.paths[0]}: {error}") from None


def _convert_repository(
    name: HubName, repository: Repository, format: str, target: Path, progress: Callback, hollow: Path | None
) -> Path:
    from strata._binding.blocks import WRITABLE
    from strata._convert.model import download_settings, write_converted

    if format not in WRITABLE:
        raise repository.error(f"its safetensors can be converted to {', '.join(WRITABLE)}, not {format}")
    settings, weights = download_settings(repository)
    if hollow:
        checkpoint = hollow_safetensors(repository, weights, hollow)[0].parent
        for file in settings:
            (checkpoint / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(repository.snapshot / file, checkpoint / file)
        write_converted(checkpoint, hollow / target.name, name.name, FORMATS[format], None)
        return hollow / target.name

    def write(out: Path) -> None:
        checkpoint = repository.download(weights, progress)
        cache.note([checkpoint / file for file in weights + settings], checkpoint_record(name))
        write_converted(checkpoint, out, name.name, FORMATS[format], progress)

    return cache.made_once(target, write)
