"""Writes a GGUF file, quantizing slabs of rows on a few threads."""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._binding.blocks import quantize
from strata._convert.weight import Mxfp4Weight, Weight
from strata._errors import ModelFileError
from strata._events import Progress
from strata._gguf import Format
from strata._gguf.header import DEFAULT_ALIGNMENT, round_up
from strata._support.folders import lack_of_room
from strata._support.host import files

_SLAB_WEIGHTS = 1 << 20  # encoded at a time, so that memory does not grow with a tensor's size
_MAX_THREADS = 8  # each has slabs in hand, so this bounds the memory too

# GGUF's value types, by NumPy's name or else Python's.
_VALUE_TYPES = {"int": 4, "int32": 5, "float": 6, "float32": 6, "bool": 7, "str": 8, "uint64": 10}


@dataclass(frozen=True)
class Output:
    """A tensor to be written."""

    name: str
    weight: Weight
    format: Format

    @property
    def nbytes(self) -> int:
        return self.weight.rows * self.format.nbytes(self.weight.shape[-1])

    def slabs(self) -> Iterator[range]:
        rows = self.weight.rows
        step = max(1, _SLAB_WEIGHTS // self.weight.shape[-1])
        return (range(start, min(start + step, rows)) for start in range(0, rows, step))

    def encode(self, rows: range) -> NDArray[np.uint8]:
        if isinstance(self.weight, Mxfp4Weight):
            return self.weight.read_blocks(np.arange(rows.start, rows.stop))
        with np.errstate(all="ignore"):  # an overflow is reported below
            values = self.weight.read(np.arange(rows.start, rows.stop))
        try:
            return quantize(values, self.format.name)
        except ValueError as error:
            raise ModelFileError(f"tensor {self.name!r} cannot be converted: {error}") from None


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    outputs: Sequence[Output],
    progress: Callable[[Progress], object] | None,
) -> None:
    """Without `progress` no weight is read, and the file has a hole in their place."""
    _write_header(path, metadata, outputs)
    if progress is None:
        sizes = (path.stat().st_size, *(output.nbytes for output in outputs))
        return files.extend_with_hole(path, sum(round_up(size, DEFAULT_ALIGNMENT) for size in sizes))
    done = 0
    total = sum(output.nbytes for output in outputs)
    if problem := lack_of_room(path.parent, total):
        raise OSError(errno.ENOSPC, f"the conversion {problem}")
    progress(Progress("convert", done, total))
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    with path.open("ab") as file, ThreadPoolExecutor(threads, "strata-convert") as pool:

        def pad() -> None:
            file.write(bytes(round_up(file.tell(), DEFAULT_ALIGNMENT) - file.tell()))

        for rows, data in _encoded(outputs, pool, ahead=2 * threads):
            if rows.start == 0:
                pad()
            done += file.write(data.data)
            progress(Progress("convert", done, total))
        pad()


def _encoded(
    outputs: Sequence[Output], pool: ThreadPoolExecutor, ahead: int
) -> Iterator[tuple[range, NDArray[np.uint8]]]:
    """Every slab in order. `Executor.map` would hold them all if the disk were the slower part."""
    pending: deque[tuple[range, Future[NDArray[np.uint8]]]] = deque()
    for output in outputs:
        for rows in output.slabs():
            pending.append((rows, pool.submit(output.encode, rows)))
            if len(pending) > ahead:
                rows, future = pending.popleft()
                yield rows, future.result()
    for rows, future in pending:
        yield rows, future.result()


def _write_header(path: Path, metadata: Mapping[str, Any], outputs: Sequence[Output]) -> None:
    import gguf  # slow to import

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key == "general.architecture":
            continue
        if isinstance(value, np.ndarray):
            items = gguf.GGUFValueType(_VALUE_TYPES[value.dtype.name])
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, items)
        elif isinstance(value, list):
            writer.add_array(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType(_VALUE_TYPES[type(value).__name__]))
    for output in outputs:
        type_id: Any = output.format.id  # the package's enum lacks Q2_0
        writer.add_tensor_info(output.name, output.weight.shape, np.dtype(np.float32), output.nbytes, type_id)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except UnicodeEncodeError as error:
        raise ModelFileError(f"the name or token {error.object[:80]!r} is not valid Unicode") from None
    finally:
        writer.close()
