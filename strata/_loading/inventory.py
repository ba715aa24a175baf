"""What strata has downloaded and converted: listing it, and removing it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from strata._errors import ModelFileError
from strata._hub import snapshots
from strata._hub.names import HubName, parse_source
from strata._loading import cache
from strata._loading.lookup import DEFAULT_FORMAT
from strata._support import host

_LOCAL_CONVERSION = re.compile(r"[0-9a-f]{16}\.gguf")
_RECORDS = {
    ".txt": "download",
    ".mtp": "download, MTP head",
    ".mmproj": "download, vision tower",
    ".checkpoint": "download, safetensors",
}


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    kind: str
    path: Path  # in strata's cache: the conversion, or the record of the download
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def entries() -> list[Entry]:
    found = (entry for path in sorted(cache.root().glob("*/*")) for entry in _entries_at(path))
    return sorted(found, key=lambda entry: entry.name.lower())


def _entries_at(path: Path) -> Iterator[Entry]:
    if _LOCAL_CONVERSION.fullmatch(path.name):
        yield Entry(path.parent.name, "conversion of a folder", path, (path,))
        return
    label, _, revision = path.stem.partition("@")
    name = HubName(path.parent.name.replace("--", "/", 1), None, unquote(revision) or None)
    if path.suffix == ".gguf" and label.startswith(f"{name.name}-"):
        yield Entry(str(name.with_variant(label.rpartition("-")[2])), "conversion", path, (path,))
    elif path.suffix == ".gguf" and label == "mmproj":
        yield Entry(str(name.with_variant(label)), "conversion, vision tower", path, (path,))
    elif path.suffix == ".gguf":
        yield Entry(str(name.with_variant("mtp")), "conversion, MTP head", path, (path,))
    elif path.suffix in _RECORDS and (files := tuple(filter(Path.exists, cache.listed(path)))):
        yield Entry(str(name.with_variant(_variant(label, files[0]))), _RECORDS[path.suffix], path, files)


def _variant(label: str, file: Path) -> str | None:
    """A label is in lower case, and the file's path tells how its publisher writes it."""
    variant = label.replace("--", "/")
    written = re.findall(re.escape(variant), file.as_posix(), re.IGNORECASE)
    return None if label == "default" else written[-1] if written else variant


def matching_entries(text: str) -> list[Entry]:
    """A repository alone stands for all its entries, and a folder for its conversion."""
    everything = entries()
    found = [entry for entry in everything if entry.name == text and "/" not in text]
    if not found:
        with suppress(ModelFileError):
            origin = parse_source(text)
            found = [entry for entry in everything if _is_named(entry, origin)]
    if not found:
        raise ModelFileError(f"{text}: not in the cache; `strata list` shows what is")
    same_files = {entry.files[0] for entry in found if entry.kind == "download"}
    return [entry for entry in everything if entry in found or entry.files[0] in same_files]


def _is_named(entry: Entry, origin: Path | HubName) -> bool:
    if isinstance(origin, Path):
        folder = origin.resolve()
        names = folder.name, f"mmproj-{folder.name}"
        return entry.path.parent in (cache.conversion_folder(name, str(folder)) for name in names)
    if origin.variant is None and origin.revision is None:
        return entry.path.parent == cache.hub_folder(origin.repository)
    spellings = [origin, replace(origin, variant=origin.variant or DEFAULT_FORMAT)]
    return entry.name.lower() in [str(name).lower() for name in spellings]


def remove(doomed: Sequence[Entry]) -> None:
    """A file that another entry needs too, such as an n-gram table, stays."""
    kept = {file for entry in entries() if entry not in doomed for file in entry.files}
    for entry in doomed:
        if snapshot := snapshots.snapshot_of(entry.files[0]):
            snapshots.delete(snapshot, set(entry.files) - kept)
            if snapshot not in map(snapshots.snapshot_of, kept):
                snapshots.release(snapshot)
        host.files.remove(entry.path)
        with suppress(OSError):  # it is not empty
            entry.path.parent.rmdir()
