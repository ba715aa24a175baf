"""State on disk: saved sessions, and the prefixes in a `cache_dir`. docs/sessions.md has the format."""

import errno
import hashlib
import json
import logging
import mmap
import os
import stat
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._engine import Engine, Sequence, Tokens
from strata._errors import BackendError, OutOfMemoryError, SessionFileError
from strata._events import Message
from strata._scheduling import shared_length
from strata._source.atomic import claim, remove_abandoned_drafts

logger = logging.getLogger("strata")
Bytes: TypeAlias = NDArray[np.uint8]

SESSION, PREFIX = b"STRATAss", b"STRATApx"
VERSION = 1
# Magic, version, the JSON part's checksum and length, and the state's checksum and length.
_HEADER = struct.Struct("<8sIIQIQ")
_LONGEST_DESCRIPTION = 1 << 30
_POPULATE_READ = 22  # MADV_POPULATE_READ, which Python does not name


def write_file(path: Path, magic: bytes, description: Any, state: Bytes | None) -> None:
    text, data = json.dumps(description).encode(), memoryview(b"") if state is None else state.data
    with claim(path) as draft:
        with draft.path.open("r+b") as file:
            file.write(_HEADER.pack(magic, VERSION, zlib.crc32(text), len(text), zlib.crc32(data), len(data)))
            file.write(text)
            file.write(data)
        draft.publish()


def _map(descriptor: int) -> Bytes:
    """Read in at once: that is faster, and a failing disk is then an error rather than a SIGBUS."""
    mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    try:
        mapped.madvise(_POPULATE_READ)
    except OSError as error:
        if error.errno != errno.EINVAL:  # as before Linux 5.14
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from error
    return np.frombuffer(mapped, np.uint8)


def read_file(path: Path, magic: bytes, *, with_state: bool = True) -> tuple[Any, Bytes | None]:
    def refuse(cause: str) -> NoReturn:
        raise SessionFileError(f"{path}: {cause}")

    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            refuse("not a regular file")
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(magic):
                refuse("not a strata session file")
            _, version, text_sum, text_size, state_sum, state_size = _HEADER.unpack(header)
            if version != VERSION:
                refuse(f"it has format version {version}, and this release reads version {VERSION}")
            size, expected = os.fstat(file.fileno()).st_size, _HEADER.size + text_size + state_size
            if size != expected:
                refuse(f"damaged: it has {size} bytes, and should have {expected}")
            if text_size > _LONGEST_DESCRIPTION:
                refuse(f"damaged: its description claims {text_size} bytes")
            text = file.read(text_size)
            state = _map(file.fileno())[size - state_size :] if with_state else np.empty(0, np.uint8)
    except OSError as error:
        raise SessionFileError(f"{path}: cannot be read: {error.strerror}") from error
    if zlib.crc32(text) != text_sum or (with_state and zlib.crc32(state.data) != state_sum):
        refuse("damaged: its checksum does not match")
    try:
        return json.loads(text), state if len(state) else None
    except (ValueError, RecursionError):
        refuse("damaged: its description is not JSON")


@dataclass(frozen=True, slots=True)
class SavedSession:
    fingerprint: str
    head: str
    model: str
    messages: list[Message]
    options: dict[str, Any]
    state: Bytes | None

    def write(self, path: Path) -> None:
        description = {
            name: getattr(self, name) for name in ("fingerprint", "head", "model", "messages", "options")
        }
        write_file(path, SESSION, description, self.state)

    @classmethod
    def read(cls, path: Path) -> Self:
        description, state = read_file(path, SESSION)
        match description:
            case {
                "fingerprint": str(fingerprint),
                "model": str(model),
                "messages": list(messages),
                "options": dict(options),
            }:
                if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
                    options["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
                return cls(fingerprint, str(description.get("head")), model, messages, options, state)
        raise SessionFileError(f"{path}: damaged: its description lacks a field")


class DiskArchive:
    """Prefixes that outlive the process. It is only a cache, so a file that gives trouble is skipped."""

    SHORTEST = 128  # tokens; a shorter prefix is read about as fast as it is loaded

    def __init__(self, root: Path, limit: int, owner: str, engine: Engine) -> None:
        self._root, self._limit, self._engine = root / "prefixes", limit, engine
        self._folder = self._root / f"{owner}-{engine.page_bytes}-{engine.recurrent_bytes}"
        self._folder.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(self._root)
        self._index: dict[Path, tuple[Tokens, int]] = {}  # each file's tokens, and the fewest that it serves
        for path in self._folder.glob("*.prefix"):
            with suppress(SessionFileError, KeyError, TypeError, ValueError, OverflowError):
                description, _ = read_file(path, PREFIX, with_state=False)
                self._index[path] = (
                    np.array(description["tokens"], np.int32).ravel(),
                    int(description["floor"]),
                )

    def get(self, prompt: Tokens, longer_than: int) -> Sequence | None:
        lengths = {path: shared_length(tokens, prompt) for path, (tokens, _) in self._index.items()}
        for path in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[path] < max(longer_than + self.SHORTEST, self._index[path][1]):
                continue
            try:
                state = read_file(path, PREFIX)[1]
                sequence = self._engine.restore(np.empty(0, np.uint8) if state is None else state)
                if sequence.floor <= shared_length(sequence.tokens(), prompt):
                    with suppress(OSError):
                        path.touch()
                    return sequence
            except OutOfMemoryError:
                return None
            except (SessionFileError, ValueError) as error:
                logger.warning("a cached prefix is dropped: %s", error)
            self._remove(path)
        return None

    def put(self, sequence: Sequence) -> None:
        tokens, floor = sequence.tokens(), sequence.floor
        if len(tokens) < self.SHORTEST or self._engine.bytes_for(len(tokens)) > self._limit:
            return
        shared = {
            path: (shared_length(old, tokens), old, lowest) for path, (old, lowest) in self._index.items()
        }
        if any(length == len(tokens) and lowest <= floor for length, _, lowest in shared.values()):
            return
        path = self._folder / f"{hashlib.sha256(tokens.data).hexdigest()[:32]}.prefix"
        try:
            write_file(path, PREFIX, {"tokens": tokens.tolist(), "floor": floor}, sequence.export())
            for other, (length, old, lowest) in shared.items():
                if other != path and length == len(old) and floor <= lowest:
                    self._remove(other)
            self._index[path] = tokens, floor
            self._trim()
        except (OSError, MemoryError, BackendError, OutOfMemoryError) as error:
            logger.warning("a prefix could not be cached: %s", error)

    def distrust(self, tokens: Tokens) -> None:
        for path, (old, _) in list(self._index.items()):
            if shared_length(old, tokens) >= min(len(old), len(tokens)):
                self._remove(path)

    def _remove(self, path: Path) -> None:
        self._index.pop(path, None)
        with suppress(OSError):
            path.unlink()

    def _trim(self) -> None:
        """The limit covers every model's files, and the least recently used go first."""
        files = {path: path.stat() for path in self._root.glob("*/*.prefix")}
        total = sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if total > self._limit:
                total -= files[path].st_size
                self._remove(path)
