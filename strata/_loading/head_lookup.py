"""Finds the file that holds a model's MTP head, downloading and converting when it has to."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import Path

from strata._errors import ModelFileError
from strata._gguf import Pack
from strata._gguf.pack import shard_names
from strata._hub.names import HubName, matching, visible
from strata._hub.repository import Repository
from strata._loading import cache
from strata._loading.cache import Callback
from strata._loading.hollow import hollow_ggufs, hollow_safetensors
from strata._loading.variants import unclear_name

FLASH_NEXT = "qwen4exp"  # the one whose head is published in several dialects, and as safetensors
WITH_HEADS = ("deepseek2", "glm-dsa", "glm4moe", "qwen35", "qwen35moe", "qwen3next", FLASH_NEXT)

_PUBLISHED = "unsloth/Qwen3.8-Flash-Next-GGUF:shared-Q8_0"
_HEAD_NAME = re.compile(r"(?<![a-z])mtp(?![a-z]).*\.gguf$", re.IGNORECASE)


def head_advice(architecture: str) -> str:
    if architecture not in WITH_HEADS:
        return f"strata runs none for the {architecture} architecture"
    if architecture != FLASH_NEXT:
        return (
            "use a GGUF that has its head, as `strata convert` writes it, "
            "or name a GGUF of the head alone with mtp= (or --mtp)"
        )
    return (
        f'for Qwen3.8-Flash-Next, pass mtp="{_PUBLISHED}" (or --mtp) to download one of 2.8 GB, '
        "or put a file from that repository's MTP folder beside the model"
    )


def _advice_for(model: Pack) -> str:
    return head_advice(str(model.architecture))


def _check_convertible(origin: object, model: Pack) -> None:
    if model.architecture != FLASH_NEXT:
        raise ModelFileError(
            f"{origin}: this model's head cannot be converted by itself; {_advice_for(model)}"
        )


def heads_beside(model: Pack) -> list[Path]:
    """Those next to it, and in an MTP folder there or one level up. The most alike in name come first."""
    path = model.paths[0]
    found = [path.parent / name for name in _head_names(visible(path.parent, "*"))]
    for folder in path.parents[:2]:
        found += [folder / name for name in _head_names(visible(folder, "[Mm][Tt][Pp]/*"))]
    return sorted(
        (head for head in dict.fromkeys(found) if head not in model.paths),
        key=lambda head: -SequenceMatcher(None, head.name, path.name).ratio(),
    )


def resolve_head(origin: Path | HubName, model: Pack, progress: Callback, hollow: Path | None) -> Path:
    """A GGUF file, from a file, a folder or a repository. `hollow` is as for a model."""
    if isinstance(origin, HubName):
        return _from_hub(origin, model, progress, hollow)
    if origin.is_dir():
        return _from_folder(origin, model, progress)
    return convert_head(origin, [origin], model, progress) if origin.suffix == ".safetensors" else origin


def convert_head(origin: Path, sources: list[Path], model: Pack, progress: Callback) -> Path:
    from strata._convert.head import head_settings, write_head

    _check_convertible(origin, model)
    key = str(origin.resolve()), head_settings(model).values
    return cache.converted(
        f"mtp-{origin.name}", key, sources, lambda out: write_head(sources, model, out, progress)
    )


def _head_names(files: Iterable[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in files if _HEAD_NAME.search(name)})


def _from_folder(folder: Path, model: Pack, progress: Callback) -> Path:
    from strata._convert.head import head_files

    names = visible(folder, "*")
    heads = _head_names(names + visible(folder, "*/*")) or [name for name in names if name.endswith(".gguf")]
    if len(heads) > 1:
        raise ModelFileError(f"{folder}: the folder holds several heads; name one of {', '.join(heads)}")
    if heads:
        return folder / heads[0]
    if sources := head_files(names, lambda name: folder / name):
        return convert_head(folder, [folder / name for name in sources], model, progress)
    foreign = "rt" in (folder.name, *names)
    cause = "another engine's runtime files cannot be used" if foreign else "the folder holds no MTP head"
    raise ModelFileError(f"{folder}: {cause}; {_advice_for(model)}")


def _from_hub(name: HubName, model: Pack, progress: Callback, hollow: Path | None) -> Path:
    from strata._convert.head import head_files, head_settings, write_head

    folder = cache.hub_folder(name.repository)
    record = folder / f"{name.label}.mtp"
    is_flash_next = model.architecture == FLASH_NEXT
    settings = head_settings(model).values if is_flash_next else {}
    converted = folder / f"mtp-{cache.digest(settings)}{name.revision_label}.gguf"
    if found := cache.recall(record):
        return found
    if converted.exists() and not name.variant:
        return converted

    repository = Repository(name)
    heads = _head_names(repository.files)
    published = matching(heads, name.variant) if name.variant else heads
    if len(published) == 1 and hollow:
        return hollow_ggufs(repository, shard_names(published[0]), hollow)
    if len(published) == 1:
        return cache.download(repository, shard_names(published[0]), record, progress)
    if heads or name.variant:
        raise unclear_name(name, repository, published, heads)
    _check_convertible(name.repository, model)
    if not (sources := head_files(repository.files, lambda file: repository.download([file]) / file)):
        raise repository.error(f"it holds no MTP head; {_advice_for(model)}")
    if hollow:
        write_head(hollow_safetensors(repository, sources, hollow), model, hollow / converted.name, None)
        return hollow / converted.name

    def write(out: Path) -> None:
        snapshot = repository.download(sources, progress)
        cache.note(
            [snapshot / file for file in sources], folder / f"mtp-safetensors{name.revision_label}.checkpoint"
        )
        write_head([snapshot / file for file in sources], model, out, progress)

    return cache.made_once(converted, write)
