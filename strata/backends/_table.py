"""A Python `Backend` as the table of C functions that the engine calls."""

from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata._gguf.formats import FORMATS_BY_ID
from strata._native import ffi, lib, new
from strata._program import INT64
from strata.backends._interface import Backend, Floats, Kernel, Op, Span, Step, Weight

KINDS = {getattr(lib, name): name.removeprefix("STRATA_OP_").lower() for name in dir(lib) if "_OP_" in name}
del KINDS[lib.STRATA_OP_SHORTLIST]  # only for a device with its own memory
FLAGS = {
    name: getattr(lib, f"STRATA_{name.upper()}")
    for name in ("accumulate", "silu", "adjacent", "sigmoid", "grouped")
}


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
    row_bytes = format.nbytes(weight.columns)
    data = array(weight.data, (weight.count, weight.rows, row_bytes), np.uint8, (weight.stride, row_bytes, 1))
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
            name: getattr(op, name) for name in ("heads", "key_heads", "step", "boundary", "scale", "epsilon")
        },
        **{name: bool(op.flags & flag) for name, flag in FLAGS.items()},
    )


def describe_span(op: Any, span: Any) -> Span:
    end = span.position + span.rows
    paged = op.kind in (lib.STRATA_OP_ATTEND, lib.STRATA_OP_SELECT)

    def part(block: Any, dtype: DTypeLike, present: bool) -> NDArray[Any]:
        length = op.state_bytes // np.dtype(dtype).itemsize if present else 0
        return array(ffi.cast("char*", block) + op.state_offset, (length,), dtype)

    return Span(
        rows=slice(span.row, span.row + span.rows),
        position=span.position,
        tokens=array(span.tokens, (end,), np.int32),
        replay=span.replay,
        tentative=bool(span.tentative),
        pages=[
            part(span.pages[i], np.uint8, True) for i in range(paged and -(-end // lib.STRATA_PAGE_TOKENS))
        ],
        state_in=part(span.state_in, np.float32, not paged),
        state_out=part(span.state_out, np.float32, not paged),
    )


def view_rows(view: Any, rows: int) -> Floats:
    return array(view.data, (rows, view.width), np.float32, (4 * view.stride, 4))


def describe_step(op: Any, batch: Any) -> Step:
    on_outputs = op.flags & lib.STRATA_ON_OUTPUTS
    rows = batch.outputs if on_outputs else batch.rows
    input_rows = batch.rows if op.kind == lib.STRATA_OP_GATHER else rows
    # Spans cost time to describe, so an op gets them only if it has state or depends on tokens alone.
    has_spans = op.state_bytes or op.kind in (
        lib.STRATA_OP_EMBED,
        lib.STRATA_OP_NGRAM_EMBED,
        lib.STRATA_OP_ANGLES,
    )
    return Step(
        out=view_rows(op.out, rows),
        inputs=tuple(view_rows(view, input_rows) for view in getattr(op, "in")),
        spans=[describe_span(op, batch.spans[i]) for i in range(batch.span_count if has_spans else 0)],
        decode_rows=batch.decode_outputs if on_outputs else batch.decode_rows,
        output_rows=array(batch.output_rows, (batch.outputs,), np.uint32),
    )


class Table:
    """`struct` is the table. An exception in the backend fails the engine's call, and waits in `failure`."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.name = backend, type(backend).__name__
        self._accepted: dict[int, Kernel] = {}  # by the op's index
        self._runs: list[list[tuple[Any, Kernel]]] = []
        self._callbacks: list[Any] = []
        self.failure: BaseException | None = None
        self.struct = new("strata_backend", abi_version=lib.STRATA_ABI_VERSION)
        self._export("close", lambda _: self._runs.clear())
        self._export("supports", self._supports, 0)
        self._export("prepare", self._prepare, lib.STRATA_BACKEND_FAILED)
        self._export("launch", self._launch, lib.STRATA_BACKEND_FAILED)
        self._export("discard", lambda _, run: None)

    def _export(self, name: str, function: Callable[..., Any], on_error: int | None = None) -> None:
        def remember(
            kind: type[BaseException], error: BaseException, traceback: TracebackType | None
        ) -> None:
            self.failure = error

        callback = ffi.callback(ffi.typeof(getattr(self.struct, name)), function, on_error, remember)
        self._callbacks.append(callback)
        setattr(self.struct, name, callback)

    def _supports(self, _: Any, op: Any) -> int:
        kernel = self._backend.prepare(describe_op(op))
        if kernel is not None:
            self._accepted[op.index] = kernel
        return kernel is not None

    def _prepare(self, _: Any, ops: Any, count: int, run: Any, error: Any) -> int:
        run[0] = ffi.cast("void*", len(self._runs))
        self._runs.append([(ops[i], self._accepted.pop(ops[i].index)) for i in range(count)])
        return 0

    def _launch(self, _: Any, run: Any, batch: Any, error: Any) -> int:
        for op, kernel in self._runs[int(ffi.cast("uintptr_t", run))]:
            if batch.abort[0] or (op.flags & lib.STRATA_ON_OUTPUTS and not batch.outputs):
                break
            kernel(describe_step(op, batch))
        return 0
