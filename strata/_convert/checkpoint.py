"""The safetensors files of a Hugging Face folder. They are untrusted, so every size is checked."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from strata._convert.settings import Settings, refuse_lfs_pointer
from strata._convert.weight import Floats, Indices, Weight
from strata._errors import ModelFileError
from strata._gguf import read_header

INDEX = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_AXES = 8
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_FP8 = "F8_E4M3"
_DTYPES = _FLOATS | {"I64": "<i8", "U8": "u1", _FP8: "u1"}
_FP8_BLOCK = 128  # rows and columns that share a scale, unless one serves the whole matrix


def _fp8_values() -> Floats:
    codes = np.arange(128)
    exponents = codes >> 3
    magnitudes = np.where(exponents, 8 + codes % 8, 2 * codes) * 2.0 ** (exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes], dtype=np.float32)


_FP8_VALUES = _fp8_values()


@dataclass(frozen=True, slots=True)
class _Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def span(self, start: int, stop: int) -> NDArray[Any]:
        """Rows `start` to `stop`, as they are stored."""
        dtype = np.dtype(_DTYPES[self.dtype])
        width = self.shape[-1]
        values = np.empty((stop - start, width), dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * width * dtype.itemsize)
                size = file.readinto(values.data)
        except OSError as error:
            raise ModelFileError(f"{self.path}: cannot be read: {error.strerror}") from error
        if size != values.nbytes:
            raise ModelFileError(f"{self.path}: truncated while it was being read")
        return values

    def rows(self, rows: Indices) -> NDArray[Any]:
        start = int(rows.min())
        return self.span(start, int(rows.max()) + 1)[rows - start]

    def floats(self, rows: Indices) -> Floats:
        values = self.rows(rows)
        if self.dtype == _FP8:
            return _FP8_VALUES.take(values)
        if self.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)  # BF16 is F32's top half
        return values.astype(np.float32, copy=False)


class Checkpoint:
    """Hands out each tensor once, so that whatever a family leaves behind can be reported."""

    def __init__(self, origin: Path, files: Iterable[Path], prefix: str | tuple[str, ...] = "") -> None:
        self._origin = origin
        self._left: dict[str, _Stored] = {}
        for path in files:
            read = _read_gguf_header if path.suffix == ".gguf" else _read_header
            for name, stored in read(path):
                if name in self._left:
                    raise ModelFileError(f"{path}: tensor {name!r} is also in {self._left[name].path.name}")
                if name.startswith(prefix):
                    self._left[name] = stored

    @classmethod
    def of_folder(cls, folder: Path, prefix: str | tuple[str, ...] = "") -> Self:
        return cls(folder, _weight_files(folder), prefix)

    @classmethod
    def of_files(cls, files: Sequence[Path], prefix: str) -> Self:
        """Only the tensors whose names begin with `prefix`."""
        return cls(files[0] if len(files) == 1 else files[0].parent, files, prefix)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int | None) -> Weight:
        """The tensor `name`, which must have `shape`; None stands for any size."""
        if f"{name}_scale_inv" in self and len(shape) == 2:
            return self._take_fp8(name, shape)
        stored = self._pop(name, shape, tuple(_FLOATS))
        return Weight(stored.shape, stored.floats)

    def _take_fp8(self, name: str, shape: tuple[int | None, ...]) -> Weight:
        stored = self._pop(name, shape, (_FP8,))
        self._left.pop(name.removesuffix("weight") + "activation_scale", None)  # activations stay floats
        found = self._left[f"{name}_scale_inv"].shape
        blocks = tuple(-(-size // _FP8_BLOCK) for size in stored.shape)
        scales = self._pop(f"{name}_scale_inv", found if math.prod(found) == 1 else blocks, tuple(_FLOATS))
        scales = replace(scales, shape=(1, math.prod(found)))

        def read(rows: Indices) -> Floats:
            factors = scales.floats(np.zeros(1, np.int64))
            if factors.size > 1:
                factors = factors.reshape(blocks)[rows // _FP8_BLOCK].repeat(_FP8_BLOCK, 1)[
                    :, : stored.shape[1]
                ]
            return stored.floats(rows) * factors

        return Weight(stored.shape, read)

    def take_bytes(self, name: str, *shape: int) -> Callable[[Indices], NDArray[np.uint8]]:
        """Reads rows, which are counted over the first two axes and hold all of the others."""
        stored = self._pop(name, shape, ("U8",))
        return replace(stored, shape=(shape[0] * shape[1], math.prod(shape[2:]))).rows

    def take_integers(self, name: str, count: int) -> NDArray[np.int64]:
        return self._pop(name, (count,), ("I64",)).span(0, 1).ravel()

    def discard(self, fragment: str) -> None:
        self._left = {name: stored for name, stored in self._left.items() if fragment not in name}

    def remove_prefix(self, prefix: str) -> None:
        self._left = {name.removeprefix(prefix): stored for name, stored in self._left.items()}

    def rename_prefix(self, old: str, new: str) -> None:
        self._left = {
            new + name.removeprefix(old) if name.startswith(old) else name: stored
            for name, stored in self._left.items()
        }

    def check_all_taken(self) -> None:
        if self._left:
            names = ", ".join(sorted(self._left)[:4]) + (", ..." if len(self._left) > 4 else "")
            raise ModelFileError(f"{self._origin}: unexpected tensors, which would be lost: {names}")

    def _pop(self, name: str, shape: tuple[int | None, ...], dtypes: tuple[str, ...]) -> _Stored:
        stored = self._left.pop(name, None)
        if stored is None:
            raise ModelFileError(f"{self._origin}: tensor {name!r} is missing")
        if stored.dtype not in dtypes:
            raise ModelFileError(
                f"{stored.path}: tensor {name!r} is {stored.dtype}, not {' or '.join(dtypes)}"
            )
        if len(shape) != len(stored.shape) or any(
            expected not in (None, size) for expected, size in zip(shape, stored.shape, strict=True)
        ):
            raise ModelFileError(
                f"{stored.path}: tensor {name!r} has shape {stored.shape}, and the model needs {shape}"
            )
        return stored


def indexed_files(index: Path, prefix: str = "") -> list[str]:
    """The names of the shards in which an index lists a tensor that begins with `prefix`."""
    settings = Settings.read(index)
    names = settings.get("weight_map")
    if not isinstance(names, dict) or not all(map(_is_bare_name, names.values())):
        raise settings.error("weight_map should map tensors to files in the same folder")
    return sorted({file for tensor, file in names.items() if tensor.startswith(prefix)})


def _is_bare_name(name: object) -> bool:
    """On either system, so a backslash or a drive counts too."""
    return isinstance(name, str) and PureWindowsPath(name).name == name


def holds_safetensors_header(opening: bytes) -> bool:
    """Whether the first bytes of a file are enough to read its header, or to find it faulty."""
    size = int.from_bytes(opening[:8], "little")
    return size > _MAX_HEADER_BYTES or 8 + size <= len(opening)


def integer_spans(path: Path) -> list[tuple[int, int]]:
    """The offsets and lengths of the tensors that `take_integers` may be asked for."""
    vectors = (stored for _, stored in _read_header(path) if stored.dtype == "I64" and len(stored.shape) == 1)
    return [(stored.offset, 8 * stored.shape[0]) for stored in vectors if stored.shape[0]]


def _weight_files(folder: Path) -> list[Path]:
    # The same precedence as in transformers. Other safetensors files are adapters or copies.
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if (folder / INDEX).exists():
        return [folder / name for name in indexed_files(folder / INDEX)]
    raise ModelFileError(f"{folder}: there is neither model.safetensors nor {INDEX}")


def _read_gguf_header(path: Path) -> Iterator[tuple[str, _Stored]]:
    for name, tensor in read_header(path).tensors.items():
        yield name, _Stored(path, tensor.format.name, tensor.shape, tensor.offset)


def _read_header(path: Path) -> Iterator[tuple[str, _Stored]]:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            file_size = path.stat().st_size
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > _MAX_HEADER_BYTES:
                raise ModelFileError(f"{path}: not a safetensors file")
            if 8 + header_size > file_size:
                raise ModelFileError(f"{path}: truncated: it ends inside its header")
            header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        position = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, stop) = entry["data_offsets"]
            dtype = entry["dtype"]
            shape = tuple(entry["shape"])
            if len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in (start, stop, *shape)):
                raise ValueError(name)
            size = math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize if dtype in _DTYPES else stop - start
            if (start, stop) != (position, position + size):
                raise ModelFileError(f"{path}: the offsets of tensor {name!r} disagree with the shapes")
            position = stop
            if 8 + header_size + stop > file_size:
                raise ModelFileError(f"{path}: truncated: it ends inside tensor {name!r}")
            yield name, _Stored(path, dtype, shape, 8 + header_size + start)
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelFileError(f"{path}: damaged safetensors header") from None
