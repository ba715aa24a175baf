"""The container of strata's own files: a header, JSON and bytes, with checksums. See docs/sessions.md."""

import json
import os
import stat
import struct
import zlib
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._errors import SessionFileError
from strata._support.atomic import claim
from strata._support.host import files

Bytes: TypeAlias = NDArray[np.uint8]

VERSION = 1
# Magic, version, the JSON part's checksum and length, and the state's checksum and length.
_HEADER = struct.Struct("<8sIIQIQ")
_LONGEST_DESCRIPTION = 1 << 30  # it is read into memory, so a damaged length must not be believed


def write_file(path: Path, magic: bytes, description: Any, state: Bytes | None) -> None:
    """A new file is its owner's alone, since most hold prompts."""
    text = json.dumps(description).encode()
    data = memoryview(b"") if state is None else state.data
    with claim(path, private=True) as draft:
        with draft.path.open("r+b") as file:
            file.write(_HEADER.pack(magic, VERSION, zlib.crc32(text), len(text), zlib.crc32(data), len(data)))
            file.write(text)
            file.write(data)
        draft.publish()


def read_file(path: Path, magic: bytes, *, with_state: bool = True) -> tuple[Any, Bytes | None]:
    def refuse(cause: str) -> NoReturn:
        raise SessionFileError(f"{path}: {cause}")

    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            refuse("not a regular file")
        with files.open_shared(path) as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(magic):
                refuse("not a strata session file")
            _, version, text_sum, text_size, state_sum, state_size = _HEADER.unpack(header)
            if version != VERSION:
                refuse(f"it has format version {version}, and this release reads version {VERSION}")
            size = os.fstat(file.fileno()).st_size
            expected = _HEADER.size + text_size + state_size
            if size != expected:
                refuse(f"damaged: it has {size} bytes, and should have {expected}")
            if text_size > _LONGEST_DESCRIPTION:
                refuse(f"damaged: its description claims {text_size} bytes")
            text = file.read(text_size)
            state = np.empty(0, np.uint8)
            if with_state:
                state = np.frombuffer(files.read_whole(file, size), np.uint8)[size - state_size :]
    except OSError as error:
        raise SessionFileError(f"{path}: cannot be read: {error.strerror}") from error
    if zlib.crc32(text) != text_sum or (with_state and zlib.crc32(state.data) != state_sum):
        refuse("damaged: its checksum does not match")
    try:
        return json.loads(text), state if len(state) else None
    except (ValueError, RecursionError):
        refuse("damaged: its description is not JSON")
