"""From what a user types to files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def expand(given: str) -> Iterator[Path]:
    """The files of a path, a folder or a glob, by name. It is an error if there are none."""
    name = given if os.path.lexists(given) else os.path.expanduser(given)
    if os.path.lexists(name):
        roots = [Path(name)]
    else:
        found = set(map(Path, filter(_is_wanted, glob.iglob(name, recursive=True))))
        roots = sorted(path for path in found if found.isdisjoint(path.parents))
    empty = True
    for root in roots:
        for path in _walk(root, ()):
            empty = False
            yield path
    if empty:
        looks_like_prose = given.count(" ") > 2
        hint = "; a str is a path, so give text as Document(id, text)" if looks_like_prose else ""
        raise FileNotFoundError(f"no files at {given!r:.200}{hint}")


def absolute(path: str | os.PathLike[str]) -> str:
    """One spelling for a file. A link to a file keeps its own name, since it is a document of its own."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def folders_above(source: str) -> list[str]:
    """Nearest first, for what `absolute` gave on Linux or on Windows."""
    path = PurePosixPath(source) if source.startswith("/") else PureWindowsPath(source)
    return list(map(str, path.parents))


def is_there(source: str) -> bool:
    """The other system's paths name no file here."""
    return Path(source).is_absolute() and os.path.lexists(source)


def _is_wanted(path: str) -> bool:
    """Not hidden, and not one of the files that Office and file managers leave."""
    name = os.path.basename(path)
    return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER


def _walk(path: Path, above: tuple[str, ...]) -> Iterator[Path]:
    try:
        names = sorted(filter(_is_wanted, os.listdir(path)))
    except OSError:  # a file, or a folder whose row will say why it cannot be read
        yield path
        return
    if (real := os.path.realpath(path)) not in above:  # links can form a loop
        for name in names:
            yield from _walk(path / name, (*above, real))
