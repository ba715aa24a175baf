"""What a Python backend sees. Arrays are views of the engine's memory, as docs/ops.md describes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._binding.blocks import dequantize

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """Matrices as the file stores them: `data` is [experts, rows, bytes]. It lasts until the Model closes."""

    format: str
    columns: int
    data: Bytes = field(repr=False)

    def floats(self, expert: int = 0) -> Floats:
        """One matrix as [rows, columns], in memory of its own."""
        return dequantize(self.data[expert], self.format)


@dataclass(frozen=True, slots=True, kw_only=True)
class Op:
    """One op of the model's program. An absent input has width 0, and an absent weight is None."""

    kind: str
    width: int
    input_widths: tuple[int, ...]
    weights: tuple[Weight | None, ...]
    heads: int
    key_heads: int
    step: int
    boundary: int
    cache: str
    scale: float
    epsilon: float
    accumulate: bool
    silu: bool
    adjacent: bool
    sigmoid: bool
    grouped: bool
    # Since version 1.1 of the ops
    gelu: bool = False
    clamped: bool = False
    in_groups: bool = False
    window: int = 0
    limit: float = 0.0
    growth: float = 0.0
    # Since version 1.2
    tanh: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """Consecutive rows of one sequence, with this op's part of its pages or of its recurrent state."""

    rows: slice
    position: int
    tokens: NDArray[np.int32]
    replay: int
    tentative: bool
    pages: Sequence[Bytes]  # under a sliding window, those before it may be empty
    state_in: Floats
    state_out: Floats
    # Since version 1.2 of the ops, and empty for an op that does not use them
    values: Mapping[int, Floats] = field(default_factory=dict)  # the caller's, by the row of the step
    places: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 3), np.int32))  # [64 + rows, 3]


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One op's rows in one step. The arrays are valid only until the kernel returns.

    `run_on_cpu()` has the CPU backend compute the op instead, for this step.
    """

    out: Floats
    inputs: tuple[Floats, ...]
    spans: Sequence[Span]
    decode_rows: int
    output_rows: NDArray[np.uint32]
    run_on_cpu: Callable[[], None]


Kernel: TypeAlias = Callable[[Step], None]


class Backend(ABC):
    """A device that computes on the host's memory. docs/backends.md shows how to write one.

    It is offered only ops that mean all that they did in its `ops_version`. A class that defines `prepare`
    has its own, and inherits none.
    """

    ops_version: ClassVar[tuple[int, int]] = (1, 0)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "prepare" in vars(cls) and "ops_version" not in vars(cls):
            cls.ops_version = Backend.ops_version

    @abstractmethod
    def prepare(self, op: Op) -> Kernel | None:
        """Return the function that computes `op`, or None to decline it. Called once for each op, at load."""


@dataclass(frozen=True, slots=True)
class NativeBackend:
    """A shared library that exports `strata_backend_open`, and which of its devices to use."""

    path: str | os.PathLike[str]
    index: int = 0

    def __post_init__(self) -> None:
        os.fspath(self.path)
        if not isinstance(self.index, int) or not 0 <= self.index < 1 << 32:
            raise ValueError(f"index must be a whole number from 0, not {self.index!r}")
