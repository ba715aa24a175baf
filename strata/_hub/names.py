"""What a source names: a path or a hub repository, and which of the GGUF files found there."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from strata._errors import ModelFileError
from strata._gguf.pack import ngram_table_name, shard_names

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<variant>\w[\w./-]*))?", re.ASCII)
_SIDECAR = re.compile(r"^(mtp|ple)-|mmproj|^imatrix|[.-]imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class HubName:
    """`org/repo` or `org/repo:variant`."""

    repository: str
    variant: str | None

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def label(self) -> str:
        """The variant, as part of a file's name."""
        return (self.variant or "default").replace("/", "--").lower()

    def unclear(self, matches: list[str], choices: list[str]) -> ModelFileError:
        problem = "several files match" if matches else f"no file matches {self.variant!r}"
        listed = ", ".join(matches or choices)
        advice = f'; name one as "{self.repository}:VARIANT" from {listed}' if listed else ""
        return ModelFileError(f"{self.repository}: {problem}{advice}")


def parse_source(source: str | os.PathLike[str]) -> Path | HubName:
    """An existing path, made absolute, or else a hub name. Only a `str` can be a hub name."""
    text = os.fspath(source)
    if not text:
        raise ValueError("the model's path or name is empty")
    path = Path(os.path.expanduser(text)).absolute()
    if os.path.exists(path):
        return path
    match = _HUB_NAME.fullmatch(text) if isinstance(source, str) else None
    if match is None or match["repository"].endswith((".gguf", ".safetensors")):
        raise ModelFileError(f'{text}: no such file or folder (a hub name looks like "org/repo")')
    return HubName(match["repository"], match["variant"])


def visible(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return sorted(name for name in names if "/." not in f"/{name}")


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each model among `files`, which are relative paths."""
    models = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in models if not _SIDECAR.search(PurePosixPath(name).name)})


def matching(models: list[str], variant: str) -> list[str]:
    """The models whose paths hold `variant` as a whole word, or failing that as part of a longer name."""
    word = re.escape(variant)
    ending = r"(-\d{5}-of-\d{5})?\.gguf$"
    for pattern in (
        rf"^{word}({ending}|$)",
        rf"(?<![^/._-])(?<!UD-){word}{ending}",  # Q4_K_M is not Unsloth's UD-Q4_K_M where both exist
        rf"(?<![^/._-]){word}(?![^/.-])",
        rf"(?<![^/._-]){word}_",
    ):
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return found
    return []


def files_of(model: str, files: Collection[str]) -> list[str]:
    """The model's shards, and the n-gram table beside a model that is named as lacking one."""
    path = PurePosixPath(model)
    names = shard_names(model)
    if path.name.startswith("no-ple-"):
        neighbours = [other.name for other in map(PurePosixPath, files) if other.parent == path.parent]
        if table := ngram_table_name(path.name, neighbours):
            names += shard_names(str(path.with_name(table)))
    return names
