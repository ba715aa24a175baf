"""A Python `Backend` as the table of C functions that the engine calls."""

from collections.abc import Callable, Sequence
from functools import partial
from traceback import clear_frames
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata._binding.compiling import FLAGS
from strata._binding.native import failure, ffi, lib, new
from strata._binding.program import INT64
from strata._errors import BackendError
from strata._gguf.formats import FORMATS_BY_ID
from strata.backends._interface import Backend, Floats, Kernel, Op, Span, Step, Weight

KINDS = {getattr(lib, name): name.removeprefix("STRATA_OP_").lower() for name in dir(lib) if "_OP_" in name}
del KINDS[lib.STRATA_OP_SHORTLIST]  # only for a device with its own memory
SHAPES_KEPT = 16


def array(
    pointer: Any, shape: tuple[int, ...], dtype: DTypeLike, strides: tuple[int, ...] = ()
) -> NDArray[Any]:
    """The engine's memory as an array. Without `strides` it has one axis."""
    if 0 in shape:
        return np.empty(shape, dtype)
    item = np.dtype(dtype).itemsize
    strides = strides or (item,)
    size = item + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, ffi.buffer(ffi.cast("char*", pointer), size), strides=strides)


def describe_weight(weight: Any) -> Weight:
    format = FORMATS_BY_ID.get(weight.format, INT64)
    shape = weight.count, weight.rows, weight.row_bytes
    data = array(weight.data, shape, np.uint8, (weight.stride, weight.row_bytes, 1))
    data.flags.writeable = False
    return Weight(format.name, weight.columns, data)


def describe_op(op: Any) -> Op:
    return Op(
        kind=KINDS[op.kind],
        width=op.out.width,
        input_widths=tuple(view.width for view in getattr(op, "in")),
        weights=tuple(describe_weight(weight) if weight.data else None for weight in op.weights),
        cache=FORMATS_BY_ID.get(op.cache, INT64).name,
        **{
            name: getattr(op, name)
            for name in (
                "heads",
                "key_heads",
                "step",
                "boundary",
                "scale",
                "epsilon",
                "window",
                "limit",
                "growth",
            )
        },
        **{name: bool(op.flags & flag) for name, flag in FLAGS.items()},
    )


def describe_values(op: Any, batch: Any, span: Any) -> dict[int, Floats]:
    if op.kind not in (lib.STRATA_OP_INPUT, lib.STRATA_OP_REPLACE) or not batch.row_values:
        return {}
    width = op.out.width // (op.heads if op.kind == lib.STRATA_OP_REPLACE else 1)
    rows = (row for row in range(span.row, span.row + span.rows) if batch.row_values[row])
    return {row: array(batch.row_values[row], (width,), np.float32) for row in rows}


def describe_places(op: Any, batch: Any, index: int) -> NDArray[np.int32]:
    if op.kind != lib.STRATA_OP_ANGLES or not op.weights[1].count:
        return np.empty((0, 3), np.int32)
    span = batch.spans[index]
    first = batch.places + span.row + index * lib.STRATA_PAGE_TOKENS
    return array(first, (3 * (lib.STRATA_PAGE_TOKENS + span.rows),), np.int32).reshape(-1, 3)


def describe_span(op: Any, batch: Any, index: int) -> Span:
    span = batch.spans[index]
    end = span.position + span.rows
    paged = op.kind in (lib.STRATA_OP_ATTEND, lib.STRATA_OP_SELECT)

    def part(block: Any, dtype: DTypeLike, present: bool) -> NDArray[Any]:
        length = op.state_bytes // np.dtype(dtype).itemsize if present else 0
        return array(ffi.cast("char*", block) + op.state_offset, (length,), dtype)

    first = span.window_pages if op.window else 0
    pages = span.pages[first : first + -(-end // lib.STRATA_PAGE_TOKENS)] if paged else ()
    return Span(
        rows=slice(span.row, span.row + span.rows),
        position=span.position,
        tokens=array(span.tokens, (end,), np.int32),
        replay=span.replay,
        tentative=bool(span.tentative),
        pages=[part(page, np.uint8, page != ffi.NULL) for page in pages],
        state_in=part(span.state_in, np.float32, not paged),
        state_out=part(span.state_out, np.float32, not paged),
        values=describe_values(op, batch, span),
        places=describe_places(op, batch, index),
    )


def view_rows(view: Any, rows: int) -> Floats:
    return array(view.data, (rows, view.width), np.float32, (4 * view.stride, 4))


class _Launch:
    """The batch that is running, if one is."""

    def __init__(self, batch: Any = None) -> None:
        self.current, self._error = batch, ffi.new("strata_error*")

    @property
    def batch(self) -> Any:
        if self.current is None:
            raise BackendError("a Step is valid only until its kernel returns")
        return self.current

    def run_on_cpu(self, index: int) -> None:
        batch = self.batch
        if status := batch.run_on_cpu(batch, index, self._error):
            raise failure(status, self._error)


class _Spans(Sequence[Span]):
    """They cost time to describe, and most ops never look."""

    def __init__(self, op: Any, launch: _Launch) -> None:
        self._op, self._launch = op, launch

    def __len__(self) -> int:
        batch = self._launch.batch  # first, since a late caller's op may be gone
        return 0 if self._op.flags & lib.STRATA_ON_OUTPUTS else int(batch.span_count)

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[i] for i in found]
        return describe_span(self._op, self._launch.batch, found)


def describe_step(op: Any, batch: Any, launch: _Launch | None = None, index: int = 0) -> Step:
    launch, on_outputs = launch or _Launch(batch), op.flags & lib.STRATA_ON_OUTPUTS
    rows = batch.outputs if on_outputs else batch.rows
    input_rows = batch.rows if op.kind == lib.STRATA_OP_GATHER else rows
    return Step(
        out=view_rows(op.out, rows),
        inputs=tuple(view_rows(view, input_rows) for view in getattr(op, "in")),
        spans=_Spans(op, launch),
        decode_rows=batch.decode_outputs if on_outputs else batch.decode_rows,
        output_rows=array(batch.output_rows, (batch.outputs,), np.uint32).copy(),
        run_on_cpu=partial(launch.run_on_cpu, index),
    )


class _Run:
    """Steps of one shape follow each other while decoding, so their descriptions are kept."""

    def __init__(self, ops: list[Any], kernels: list[Kernel]) -> None:
        self._ops, self._kernels, self._launch = ops, kernels, _Launch()
        self._calls: dict[tuple[int, ...], list[tuple[Kernel, Step]]] = {}

    def _describe(self, batch: Any) -> list[tuple[Kernel, Step]]:
        return [
            (kernel, describe_step(op, batch, self._launch, index))
            for index, (op, kernel) in enumerate(zip(self._ops, self._kernels, strict=True))
            if batch.outputs or not op.flags & lib.STRATA_ON_OUTPUTS
        ]

    def launch(self, batch: Any) -> None:
        shape = batch.rows, batch.decode_rows, *(batch.output_rows[i] for i in range(batch.outputs))
        if shape not in self._calls:
            if len(self._calls) == SHAPES_KEPT:
                self._calls.clear()
            self._calls[shape] = self._describe(batch)
        self._launch.current, abort = batch, batch.abort
        try:
            for kernel, step in self._calls[shape]:
                if abort[0]:
                    break
                kernel(step)
        finally:
            self._launch.current = None


class Table:
    """`struct` is the table. An exception in the backend fails the engine's call, and waits in `failure`."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.name = backend, type(backend).__name__
        self._accepted: dict[int, Kernel] = {}  # by the op's index
        self._runs: list[_Run] = []
        self._callbacks: list[Any] = []
        self.failure: BaseException | None = None
        major, minor = backend.ops_version
        self.struct = new("strata_backend", abi_version=major << 16 | minor)
        self._export("close", self._close)
        self._export("supports", self._supports, 0)
        self._export("prepare", self._prepare, lib.STRATA_BACKEND_FAILED)
        self._export("launch", self._launch, lib.STRATA_BACKEND_FAILED)
        self._export("discard", lambda _, run: None)

    def _export(self, name: str, function: Callable[..., Any], on_error: int | None = None) -> None:
        def remember(
            kind: type[BaseException], error: BaseException, traceback: TracebackType | None
        ) -> None:
            clear_frames(traceback)  # or a debugger would read their arrays after the memory is gone
            self.failure = error.with_traceback(traceback)

        callback = ffi.callback(ffi.typeof(getattr(self.struct, name)), function, on_error, remember)
        self._callbacks.append(callback)
        setattr(self.struct, name, callback)

    def _close(self, _: Any) -> None:
        self._runs.clear()
        self._accepted.clear()

    def _supports(self, _: Any, op: Any) -> int:
        if self.failure:  # the engine is about to be closed
            return False
        kernel = self._backend.prepare(describe_op(op))
        if kernel is not None:
            if not callable(kernel):
                raise TypeError(f"prepare must return a function or None, not {type(kernel).__name__}")
            self._accepted[op.index] = kernel
        return kernel is not None

    def _prepare(self, _: Any, ops: Any, count: int, run: Any, error: Any) -> int:
        run[0] = ffi.cast("void*", len(self._runs))
        self._runs.append(_Run(list(ops[0:count]), [self._accepted[op.index] for op in ops[0:count]]))
        return 0

    def _launch(self, _: Any, run: Any, batch: Any, error: Any) -> int:
        self._runs[int(ffi.cast("uintptr_t", run))].launch(batch)
        return 0
