"""What a source names: a path or a hub repository, and which of the GGUF files found there."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from strata._errors import ModelFileError
from strata._gguf.pack import ngram_table_name, shard_names

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_PATH = r"\w[^\\:@?#\0]*"
_VARIANT = r"(:(?P<variant>\w[\w./-]*))?"
_REVISION = r"(@(?P<revision>refs/pr/\d+|\w[\w.%-]*))?"
_SITE = r"(https?://)?(www\.)?(hf|huggingface)\.co/"
_HUB_NAMES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_SITE}{_REPOSITORY}/(blob|resolve|tree)/(?P<revision>\w[\w.%-]*)(/(?P<path>{_PATH}))?/?([?#].*)?",
        rf"{_SITE}{_REPOSITORY}/?\?(.*&)?show_file_info=(?P<path>[^&]+).*",
        rf"{_SITE}{_REPOSITORY}/?([?#].*)?",
        rf"({_SITE}|hf://(models/)?)?{_REPOSITORY}{_REVISION}{_VARIANT}",
        rf"({_SITE}|hf://(models/)?)?{_REPOSITORY}{_VARIANT}{_REVISION}",
        rf"({_SITE}|hf://(models/)?)?{_REPOSITORY}{_REVISION}/(?P<path>{_PATH}\.(?i:gguf))",
    )
]
_SIDECAR = re.compile(r"^(mtp|ple|dflash|dspark|eagle3)-|mmproj|^imatrix|[.-]imatrix\.gguf$", re.IGNORECASE)
_SUFFIX = r"(-\d{5}-of-\d{5})?\.gguf$"
MAIN = "main"


@dataclass(frozen=True, slots=True)
class HubName:
    """A variant that begins with a slash is the whole path of a file."""

    repository: str
    variant: str | None
    revision: str | None = None

    def __str__(self) -> str:
        separator = ":" if self.variant and not self.variant.startswith("/") else ""
        return f"{self.repository}{self.revision_label}{separator}{self.variant or ''}"

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def label(self) -> str:
        """The variant and the revision, as part of a file's name."""
        return (self.variant or "default").replace("/", "--").lower() + self.revision_label

    @property
    def revision_label(self) -> str:
        return f"@{quote(self.revision, safe='')}" if self.revision else ""

    def with_variant(self, variant: str | None) -> "HubName":
        return replace(self, variant=variant)


def parse_source(source: str | os.PathLike[str]) -> Path | HubName:
    """An existing path, made absolute, or else a hub name. Only a `str` can be a hub name."""
    text = os.fspath(source)
    if not text:
        raise ValueError("the model's path or name is empty")
    path = Path(os.path.expanduser(text)).absolute()
    if os.path.exists(path):
        return path
    name = _parse_hub_name(text) if isinstance(source, str) else None
    if name is None:
        raise ModelFileError(f'{text}: no such file or folder (a hub name looks like "org/repo")')
    return name


def _parse_hub_name(text: str) -> HubName | None:
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _HUB_NAMES)), None)
    if match is None or match["repository"].endswith((".gguf", ".safetensors")):
        return None
    parts = match.groupdict()
    variant = parts.get("variant")
    if path := unquote(parts.get("path") or "").rstrip("/"):
        if os.path.isdir(text.partition("/")[0]):  # a mistyped path, which is none of the hub's business
            return None
        variant = "/" + shard_names(path)[0] if path.lower().endswith(".gguf") else path
    revision = unquote(parts.get("revision") or MAIN)
    if ".." in revision:
        return None
    # "latest" is Ollama's word for no variant.
    return HubName(
        match["repository"], None if variant == "latest" else variant, None if revision == MAIN else revision
    )


def visible(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return sorted(name for name in names if "/." not in f"/{name}")


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each model among `files`, which are relative paths."""
    models = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in models if not _SIDECAR.search(PurePosixPath(name).name)})


def matching(models: list[str], variant: str) -> list[str]:
    """The models whose paths hold `variant` as a whole word, or failing that as part of a longer name."""
    if variant.startswith("/"):
        return [name for name in models if f"/{name}" == variant]
    word = re.escape(variant)
    for pattern in (
        rf"^{word}({_SUFFIX}|$)",
        rf"(?<![^/._-])(?<!UD-){word}{_SUFFIX}",  # Q4_K_M is not Unsloth's UD-Q4_K_M where both exist
        rf"(?<![^/._-]){word}(?![^/.-])",
        rf"(?<![^/._-]){word}_",
    ):
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return found
    return []


def shortest_variant(model: str, models: list[str]) -> str:
    """The shortest ending of its name, such as "Q4_K_M", that picks `model` alone."""
    stem = re.sub(_SUFFIX, "", model, flags=re.IGNORECASE)
    endings = [stem[separator.end() :] for separator in re.finditer(r"[/.-]", stem)]
    candidates = [*reversed(endings), model.partition("/")[0], stem]
    return next((word for word in candidates if matching(models, word) == [model]), model)


def files_of(model: str, files: Collection[str]) -> list[str]:
    """The model's shards, and the n-gram table beside a model that is named as lacking one."""
    path = PurePosixPath(model)
    names = shard_names(model)
    if path.name.startswith("no-ple-"):
        neighbours = [other.name for other in map(PurePosixPath, files) if other.parent == path.parent]
        if table := ngram_table_name(path.name, neighbours):
            names += shard_names(str(path.with_name(table)))
    return names
