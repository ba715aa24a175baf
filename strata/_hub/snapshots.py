"""The hub client's cache, where a snapshot is a folder that stands for one commit of a repository."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_OWN_REFERENCE = "strata-"


def repository_folder(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))


def find_snapshot(name: str, revision: str) -> Path | None:
    """What strata or another program, such as `hf download`, has fetched."""
    root = repository_folder(name)
    reference = root / "refs" / revision
    snapshot = (
        root / "snapshots" / (reference.read_text("utf-8").strip() if reference.is_file() else revision)
    )
    return snapshot if snapshot.is_dir() else None


def snapshot_of(file: Path) -> Path | None:
    folders = (folder for folder in file.parents if folder.parent.name == "snapshots")
    return next((folder for folder in folders if folder.parents[1].name.startswith("models--")), None)


def add_reference(snapshot: Path, revision: str) -> None:
    """One that exists stays, since other programs find their own files by it."""
    reference = snapshot.parents[1] / "refs" / revision
    if reference.exists() or re.fullmatch("[0-9a-f]{40}", revision):
        return
    with suppress(OSError):  # a cache that is shared may be read-only
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(snapshot.name, "utf-8")


def protect(snapshot: Path) -> None:
    """`hf cache prune` deletes snapshots that nothing refers to, and a branch's reference may move on."""
    add_reference(snapshot, _OWN_REFERENCE + snapshot.name)


def release(snapshot: Path) -> None:
    (snapshot.parents[1] / "refs" / (_OWN_REFERENCE + snapshot.name)).unlink(missing_ok=True)


def delete(snapshot: Path, paths: Collection[Path]) -> None:
    """The client knows which other files share their content."""
    import huggingface_hub

    cache = huggingface_hub.scan_cache_dir(snapshot.parents[2])
    files = (file for repo in cache.repos for revision in repo.revisions for file in revision.files)
    real = {path.parent.resolve() / path.name for path in paths}
    cache.delete_files(*(file for file in files if file.file_path in real)).execute()
