"""One GGUF file: its metadata, and where its tensors lie. The file is untrusted, so every size is checked."""

import math
import re
import stat
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._errors import ModelFileError
from strata._gguf.formats import FORMATS_BY_ID, UNSUPPORTED, Format
from strata._support.mapping import Mapped, map_file

DEFAULT_ALIGNMENT = 32  # GGUF's, for a file without `general.alignment`

# Far above any real model's, and low enough that a damaged count costs little time or memory.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 18
_MAX_STRINGS = 1 << 22
_MAX_NESTING = 4
_MAX_AXES = 4

# GGUF's value types, with `struct`'s code for each number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9

_LOOKALIKES = (
    (rb"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer: fetch the real file"),
    (rb"(?s).{4}\0{4}\{", "safetensors: open the folder that holds it and its config.json"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", "an HTML page, saved in place of the download"),
    (rb"lmgg|fmgg|tjgg|algg", "the old GGML format: convert the model again"),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint"),
    (rb"\s*[{\[]", "JSON"),
    (rb"\0{16}", "zeros, as an unfinished download leaves"),
)


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where a tensor lies. `shape` ends with the contiguous axis; `offset` counts from the file's start."""

    name: str
    format: Format
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(math.prod(self.shape))

    def read(self) -> NDArray[np.uint8]:
        """A copy of the stored bytes, in the tensor's shape but with the last axis counting bytes."""
        try:
            data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise ModelFileError(f"{self.path}: cannot be read: {error.strerror}") from error
        if data.size != self.nbytes:
            raise ModelFileError(f"{self.path}: truncated inside tensor {self.name!r}")
        return data.reshape(*self.shape[:-1], -1)


@dataclass(frozen=True, slots=True)
class Header:
    """In `metadata`, arrays of numbers are NumPy arrays and all else is plain Python."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(path: str | PathLike[str]) -> Header:
    """Reads one file's header and checks it against the file's size, or raises `ModelFileError`."""
    path = Path(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelFileError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise ModelFileError(f"{path}: the file is empty")
        mapped = min(status.st_size, _MAX_HEADER_BYTES)
        with path.open("rb") as file, map_file(file, mapped) as data:
            return _Parser(path, data, status.st_size).header()
    except FileNotFoundError:
        raise ModelFileError(f"{path}: file not found") from None
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ModelFileError(f"{path}: damaged header: a string is not UTF-8") from None


def holds_header(opening: bytes) -> bool:
    """Whether the first bytes of a file are enough to read its header, or to find it faulty."""
    parser = _Parser(Path(), opening, len(opening))
    with suppress(ModelFileError, UnicodeDecodeError):
        parser.header()
    return not parser.ran_out


class _Parser:
    def __init__(self, path: Path, data: Mapped | bytes, file_size: int) -> None:
        self.path = path
        self.data = data
        self.file_size = file_size
        self.position = 0
        self.ran_out = False
        self.totals: Counter[str] = Counter()

    def header(self) -> Header:
        self.signature()
        tensor_count = self.count("tensors", _MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(self.count("metadata keys", _MAX_ENTRIES)):
            key = self.string()
            if key in metadata:
                raise self.error(f"metadata key {key!r} appears twice")
            metadata[key] = self.value(self.number("I"))
        entries = [self.tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
            raise self.error(f"general.alignment is {alignment!r}, not a power of two from 8 up")
        start = round_up(self.position, alignment)
        tensors: dict[str, Tensor] = {}
        for name, format, shape, offset in entries:
            if name in tensors:
                raise self.error(f"tensor {name!r} appears twice")
            tensors[name] = Tensor(name, format, shape, self.path, start + offset)
        if tensors:
            self.check_layout(sorted(tensors.values(), key=lambda tensor: tensor.offset), start, alignment)
        return Header(self.path, metadata, tensors)

    def signature(self) -> None:
        opening = self.data[:64]  # enough to tell what else it may be
        if not b"GGUF".startswith(opening[:4]):
            guess = next((what for pattern, what in _LOOKALIKES if re.match(pattern, opening)), None)
            raise self.error(
                "not a GGUF file; " + (f"it looks like {guess}" if guess else f"it begins {opening[:8]!r}")
            )
        self.take(4)
        version = self.number("I")
        if version in (1 << 24, 2 << 24, 3 << 24):  # 1, 2 or 3 with its bytes swapped
            raise self.error("a big-endian GGUF file; strata reads little-endian ones")
        if version not in (2, 3):
            raise self.error(f"GGUF version {version}; strata reads versions 2 and 3")

    def tensor_entry(self) -> tuple[str, Format, tuple[int, ...], int]:
        name = self.string()
        axes = self.number("I")
        if not 1 <= axes <= _MAX_AXES:
            raise self.error(f"tensor {name!r} has {axes} axes, not 1 to {_MAX_AXES}")
        layout = f"<{axes}QIQ"
        *sizes, type_id, offset = struct.unpack(layout, self.take(struct.calcsize(layout)))
        shape = tuple(reversed(sizes))
        if 0 in shape:
            raise self.error(f"tensor {name!r} has the empty shape {shape}")
        format = FORMATS_BY_ID.get(type_id)
        if format is None:
            known = UNSUPPORTED.get(type_id, "unknown, perhaps private to a fork")
            raise self.error(f"tensor {name!r} has type {type_id} ({known}), which strata does not run")
        if shape[-1] % format.block_weights:
            raise self.error(
                f"tensor {name!r} has rows of {shape[-1]} weights, "
                f"which do not hold whole {format.name} blocks of {format.block_weights}"
            )
        return name, format, shape, offset

    def check_layout(self, tensors: list[Tensor], start: int, alignment: int) -> None:
        """Only padding may lie between tensors. That also exposes a type id which a fork has reused."""
        if tensors[0].offset != start:
            raise self.error(f"the first tensor, {tensors[0].name!r}, is not at the start of the data")
        for tensor, following in pairwise(tensors):
            room = following.offset - tensor.offset
            if room == round_up(tensor.nbytes, alignment):
                continue
            cause = f"it overlaps {following.name!r}" if room < tensor.nbytes else "the file is inconsistent"
            bonsai_bytes = round_up(math.prod(tensor.shape) // 128 * 34, alignment)  # 34 bytes a block
            if tensor.format.name == "Q2_0" and room == bonsai_bytes:
                cause = "this is an old Bonsai file, whose type 42 has blocks of 128 weights"
            raise self.error(
                f"tensor {tensor.name!r} needs {tensor.nbytes} bytes as {tensor.format.name} "
                f"but the offsets give it {room}: {cause}"
            )
        end = tensors[-1].offset + tensors[-1].nbytes
        if end > self.file_size:
            raise self.error(f"truncated: it has {self.file_size} bytes and its tensors need {end}")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(self.number_code(kind))
        kind = self.number("I")
        if kind == _STRING:
            return self.strings(self.count("strings in arrays", _MAX_STRINGS))
        if kind == _ARRAY:
            if depth == _MAX_NESTING:
                raise self.error(f"damaged header: arrays are nested more than {_MAX_NESTING} deep")
            return [self.value(kind, depth + 1) for _ in range(self.count("nested arrays", _MAX_ENTRIES))]
        dtype = np.dtype("<" + self.number_code(kind))
        return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)

    def strings(self, count: int) -> list[str]:
        """`string` inlined and checked once at the end: a vocabulary makes this loop most of the work."""
        data = self.data
        end = self.position
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(data, end)[0]
                strings.append(data[start:end].decode())
        except (struct.error, OverflowError):
            raise self.overrun(end + 8) from None
        except UnicodeDecodeError:
            if end <= len(data):
                raise
        if end > len(data):
            raise self.overrun(end)
        self.position = end
        return strings

    def string(self) -> str:
        return self.take(self.number("Q")).decode()

    def count(self, what: str, limit: int) -> int:
        """The limit is on the whole header's total."""
        count: int = self.number("Q")
        self.totals[what] += count
        if self.totals[what] > limit:
            raise self.error(f"damaged header: it claims {self.totals[what]} {what}")
        return count

    def number_code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.error(f"damaged header: unknown value type {kind} before byte {self.position}")
        return _NUMBERS[kind]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position = self.position + size
        if self.position > len(self.data):
            raise self.overrun(self.position)
        return self.data[start : self.position]

    def overrun(self, end: int) -> ModelFileError:
        if end > _MAX_HEADER_BYTES:
            return self.error(f"damaged header: it claims to be at least {end} bytes long")
        self.ran_out = True
        return self.error(f"truncated: it ends inside its header, after {self.file_size} bytes")

    def error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {cause}")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
