"""Finds the vision tower that `vision=` asks for, downloading and converting when it has to."""

import logging
import os
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from strata._errors import ModelFileError
from strata._gguf import FORMATS, Pack, open_pack
from strata._hub.names import HubName, matching, parse_source, visible
from strata._hub.repository import Repository
from strata._loading import cache
from strata._loading.cache import Callback
from strata._loading.hollow import hollow_ggufs
from strata._loading.lookup import DEFAULT_FORMAT, checkpoint_record, sources_in
from strata._loading.variants import unclear_name
from strata.architectures._tower import PROJECTORS, WHOLE, Tower

logger = logging.getLogger("strata")

TowerSource: TypeAlias = Path | HubName | Literal["auto"] | None

SEEING = sorted(name for projector in PROJECTORS.values() for name in projector.architectures)


class Joined(NamedTuple):
    """A tower that fits its model."""

    tower: Tower
    placeholder: int
    was_named: bool


def parse_vision(vision: str | os.PathLike[str] | None) -> TowerSource:
    if not isinstance(vision, str | os.PathLike | None):
        raise TypeError(f'vision must be "auto", a path, a hub name or None, not {vision!r}')
    if vision is None:
        return None
    return "auto" if vision == "auto" else parse_source(vision)


def tower_advice(architecture: str) -> str:
    if architecture not in SEEING:
        return f"strata runs no vision tower for the {architecture} architecture"
    return "if it has a vision tower, put that mmproj file beside it, or name it with vision= (or --vision)"


def find_tower(
    model: Pack,
    origin: str | os.PathLike[str],
    source: TowerSource,
    progress: Callback | None = None,
    hollow: Path | None = None,
) -> Joined | None:
    """`origin` is what the model was opened by. `hollow` is as for a model."""
    report = progress or (lambda _: None)
    if source is None or (source == "auto" and model.architecture not in SEEING):
        return None
    if source != "auto":
        path = (
            _from_hub(source, report, hollow) if isinstance(source, HubName) else _from_path(source, report)
        )
        return _joined(model, path, was_named=True)
    try:
        paths = [*_converted(parse_source(origin), report, hollow), *_beside(model)]
    except ModelFileError as error:
        logger.warning("the vision tower is left out: %s", error)
        return None
    for path in paths:
        try:
            return _joined(model, path, was_named=False)
        except ModelFileError as error:  # a folder may well hold other models' towers
            logger.info("a vision tower is skipped: %s", error)
    return None


def _joined(model: Pack, path: Path, was_named: bool) -> Joined:
    tower = Tower(open_pack(path))
    keys = model.metadata
    tokens = keys.get("tokenizer.ggml.tokens")
    width = keys.get(f"{model.architecture}.embedding_length")
    if model.architecture not in tower.projector.architectures:
        cause = f"it serves the architecture {' or '.join(tower.projector.architectures)}"
    elif not isinstance(width, int) or tower.width != width:
        cause = f"its rows are {tower.width} wide, and the model's {width}"
    elif not isinstance(tokens, list) or tower.projector.placeholder not in tokens:
        cause = f"the model has no token {tower.projector.placeholder}"
    elif tower.kind == WHOLE and f"{model.architecture}.rope.dimension_sections" not in keys:
        cause = "the model has no rope.dimension_sections"
    else:
        return Joined(tower, tokens.index(tower.projector.placeholder), was_named)
    raise ModelFileError(f"{path}: not a vision tower for {model.paths[0].name}: {cause}")


def _tower_names(files: Iterable[str]) -> list[str]:
    return [name for name in files if "mmproj" in name.lower() and name.lower().endswith(".gguf")]


def _beside(model: Pack) -> list[Path]:
    """In its folder, and then one level up, as for a variant with a folder of its own. Like names first."""
    path = model.paths[0]

    def unlikeness(name: str) -> float:
        return -SequenceMatcher(None, name, path.name).ratio()

    folders = path.parents[: 2 if len(model.paths) > 1 else 1]
    return [
        each / name for each in folders for name in sorted(_tower_names(visible(each, "*")), key=unlikeness)
    ]


def _converted(origin: Path | HubName, progress: Callback, hollow: Path | None) -> Iterator[Path]:
    """The tower of a model that was converted from safetensors, if they have one."""
    if isinstance(origin, Path):
        if origin.is_dir() and visible(origin, "*.safetensors") and _has_tower(origin):
            yield _convert_folder(origin.resolve(), progress)
        return
    target = cache.hub_folder(origin.repository) / f"mmproj{origin.revision_label}.gguf"
    weights = next(filter(Path.exists, cache.listed(checkpoint_record(origin))), None)
    if target.exists():
        yield target
    elif weights and _has_tower(weights.parent):
        yield cache.made_once(target, lambda out: _write(weights.parent, out, progress))
    elif hollow and _has_tower(hollow / origin.repository):
        _write(hollow / origin.repository, hollow / target.name, None)
        yield hollow / target.name


def _has_tower(folder: Path) -> bool:
    from strata._convert.tower import has_tower

    return has_tower(folder)


def _write(folder: Path, out: Path, progress: Callback | None) -> None:
    from strata._convert.model import write_tower

    write_tower(folder, out, FORMATS[DEFAULT_FORMAT], progress)


def _convert_folder(folder: Path, progress: Callback) -> Path:
    name = f"mmproj-{folder.name}"
    return cache.converted(name, str(folder), sources_in(folder), lambda out: _write(folder, out, progress))


def _from_path(path: Path, progress: Callback) -> Path:
    if not path.is_dir():
        return path
    names = _tower_names(visible(path, "*"))
    if len(names) > 1:
        raise ModelFileError(f"{path}: the folder holds several towers; name one of {', '.join(names)}")
    if not names and not visible(path, "*.safetensors"):
        raise ModelFileError(f"{path}: the folder holds neither an mmproj file nor safetensors")
    return path / names[0] if names else _convert_folder(path.resolve(), progress)


def _from_hub(name: HubName, progress: Callback, hollow: Path | None) -> Path:
    record = cache.hub_folder(name.repository) / f"{name.label}.mmproj"
    if found := cache.recall(record):
        return found
    repository = Repository(name)
    towers = _tower_names(repository.files)
    if not towers:
        raise repository.error("it holds no mmproj file")
    published = matching(towers, name.variant) if name.variant else towers
    if len(published) != 1:
        raise unclear_name(name, repository, published, towers)
    if hollow:
        return hollow_ggufs(repository, published, hollow)
    return cache.download(repository, published, record, progress)
