"""A model's files as one: its shards, and the n-gram table where that is published apart."""

import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from strata._errors import ModelFileError
from strata._gguf.header import Header, Tensor, read_header

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_HEAD = re.compile(r"(blk\.\d+\.)nextn\.eh_proj\.weight")
_NGRAM_TABLE = "per_layer_token_embd.weight"


@dataclass(frozen=True, slots=True)
class Pack:
    """Every tensor of a model, whichever of `paths` holds it, and the first file's metadata."""

    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    # The MTP head to run, from these files or from others. Its names lack their block's prefix.
    head: dict[str, Tensor] = field(default_factory=dict)

    @property
    def architecture(self) -> str | None:
        return self.metadata.get("general.architecture")

    @property
    def is_sidecar(self) -> bool:
        """Whether it holds an MTP head and no trunk."""
        has_head = bool(self.head) or "mtp.fc_hidden.weight" in self.tensors
        return has_head and not any(name.startswith("blk.0.") for name in self.tensors)


def open_pack(path: str | PathLike[str]) -> Pack:
    """Opens a model from its only file or from any of its shards, or raises `ModelFileError`."""
    headers = _read_shards(Path(path))
    metadata = headers[0].metadata
    if not isinstance(metadata.get("general.architecture", ""), str):
        raise ModelFileError(f"{headers[0].path}: general.architecture is not a string")
    has_table = any(_NGRAM_TABLE in header.tensors for header in headers)
    if not has_table and any(key.endswith(".ple.layers") for key in metadata):
        headers += _read_ngram_table(headers[0].path)
    tensors: dict[str, Tensor] = {}
    for header in headers:
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise ModelFileError(f"{tensor.path}: tensor {name!r} is also in {tensors[name].path.name}")
            tensors[name] = tensor
    return Pack(tuple(header.path for header in headers), metadata, tensors, _head_among(tensors))


def _head_among(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (blocks := [match[1] for name in tensors if (match := _HEAD.fullmatch(name))]):
        return {}
    block = min(blocks)
    return {name.removeprefix(block): tensor for name, tensor in tensors.items() if name.startswith(block)}


def shard_names(name: str) -> list[str]:
    """The names of all the parts of the model that `name` is a part of, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def ngram_table_name(name: str, neighbours: list[str]) -> str | None:
    """Picks `ple-NAME.gguf` for `no-ple-NAME.gguf` or `NAME.gguf`, or else the only `ple-*.gguf` there is."""
    tables = {shard_names(other)[0] for other in neighbours if re.fullmatch(r"ple-.*\.gguf", other)}
    stem = match["stem"] if (match := _SHARD.fullmatch(name)) else name.removesuffix(".gguf")
    if (namesake := f"ple-{stem.removeprefix('no-ple-')}.gguf") in tables:
        return namesake
    return tables.pop() if len(tables) == 1 else None


def _read_shards(path: Path) -> list[Header]:
    given = read_header(path)
    count = _split_key(given, "count") or 1  # merging shards leaves a count of 0
    if count == 1:
        return [given]
    names = shard_names(path.name)
    if len(names) != count:
        raise ModelFileError(
            f"{path}: one of {count} parts, but not named like NAME-00001-of-{count:05}.gguf, "
            "so the others cannot be found"
        )
    headers = []
    for number, name in enumerate(names):
        sibling = path.with_name(name)
        if not sibling.exists():
            raise ModelFileError(f"{sibling}: part {number + 1} of {count} is missing")
        header = given if name == path.name else read_header(sibling)
        place = _split_key(header, "no") + 1, _split_key(header, "count")
        if place != (number + 1, count):
            raise ModelFileError(f"{sibling}: by its header this is part {place[0]} of {place[1]}")
        headers.append(header)
    total = _split_key(headers[0], "tensors.count")
    held = sum(len(header.tensors) for header in headers)
    for header in headers[1:]:
        # One n-gram table serves packs of several sizes, so its own count may be another pack's.
        if _split_key(header, "tensors.count") != total and list(header.tensors) != [_NGRAM_TABLE]:
            raise ModelFileError(f"{header.path}: a part of another model than {names[0]}")
    if held != total:
        raise ModelFileError(f"{headers[0].path}: its {count} parts hold {held} tensors, not {total}")
    return headers


def _split_key(header: Header, key: str) -> int:
    value = header.metadata.get(f"split.{key}", 0)
    if type(value) is not int:
        raise ModelFileError(f"{header.path}: split.{key} is {value!r}, not an integer")
    return value


def _read_ngram_table(model: Path) -> list[Header]:
    """Finding none is not an error here: an MTP sidecar may carry the keys, and needs no table."""
    name = ngram_table_name(model.name, [file.name for file in model.parent.glob("ple-*")])
    return _read_shards(model.with_name(name)) if name else []
