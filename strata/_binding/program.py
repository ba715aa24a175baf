"""Programs: flat lists of coarse ops, as architectures write them. docs/ops.md describes each op."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from strata._errors import ModelFileError
from strata._gguf import FORMATS, Format

KvFormat: TypeAlias = Literal["int8", "f16"]
INT64 = Format(27, "I64", 1, 8)
_KINDS_WITH_SCALES = ("embed", "project", "experts")


@dataclass(frozen=True, slots=True)
class Value:
    """Some columns of a buffer, which has a row for each token of a step."""

    buffer: int
    offset: int
    width: int

    def split(self, *widths: int) -> list["Value"]:
        offsets = itertools.accumulate(widths, initial=self.offset)
        return [Value(self.buffer, offset, width) for offset, width in zip(offsets, widths, strict=False)]


@dataclass(frozen=True, slots=True)
class Weight:
    """`count` matrices, `stride` bytes apart, in a file from `offset` on or in `source` itself."""

    format: Format
    count: int
    rows: int
    columns: int
    stride: int
    source: Path | bytes
    offset: int = 0
    scales: tuple[float, ...] = ()  # none, or a factor for each matrix that the file keeps apart from it

    @classmethod
    def constant(cls, values: ArrayLike, format: Format = FORMATS["F32"]) -> "Weight":
        array = np.atleast_2d(np.asarray(values, np.uint64 if format is INT64 else np.float32))
        return cls(format, 1, array.shape[0], array.shape[1], array.nbytes, array.tobytes())

    @property
    def scale(self) -> float:
        """Of a weight whose matrices all have the same."""
        if len(set(self.scales)) > 1:
            raise ModelFileError("a tensor has several scales where strata takes one")
        return self.scales[0] if self.scales else 1.0

    def halves(self) -> tuple["Weight", "Weight"]:
        """The first and the last half of each matrix's rows."""
        first = replace(self, rows=self.rows // 2)
        return first, replace(first, offset=self.offset + self.format.nbytes(first.rows * self.columns))


@dataclass(frozen=True, slots=True)
class Instruction:
    """An op before the engine has bound it. `parameters` are fields of `strata_op`, or names of its flags."""

    kind: str
    out: Value | None
    inputs: Sequence[Value | None]
    weights: Sequence[Weight | None]
    parameters: dict[str, Any]


class Program:
    """Each method appends an op and returns its result. With `into`, the result is added to that value."""

    def __init__(self, *, epsilon: float, kv: KvFormat) -> None:
        self.instructions: list[Instruction] = []
        self.draft_begin: int | None = None  # where the second program starts
        self._epsilon = epsilon
        self._cache = FORMATS["Q8_0" if kv == "int8" else "F16"]
        # Rounding a selection key can swap a whole block, so those are kept one step finer.
        self._selection_cache = FORMATS["F16" if kv == "int8" else "F32"]
        self._widths: list[int] = []
        self._states: dict[str, int] = {}

    def _emit(
        self,
        kind: str,
        out: Value | int,
        inputs: Sequence[Value | None] = (),
        weights: Sequence[Weight | None] = (),
        **parameters: Any,
    ) -> Value:
        if kind not in _KINDS_WITH_SCALES and any(weight and weight.scales for weight in weights):
            raise ModelFileError(f"a tensor has a scale, which the op {kind} does not take")
        if isinstance(out, int):
            self._widths.append(out)
            out = Value(len(self._widths) - 1, 0, out)
        elif kind != "replace":
            parameters["accumulate"] = True
        self.instructions.append(
            Instruction(kind, out, inputs, weights, {"epsilon": self._epsilon} | parameters)
        )
        return out

    def begin_draft_head(self) -> None:
        """The ops that follow are a second program, which uses no value of the first."""
        self.draft_begin = len(self.instructions)

    def state(self, name: str) -> int:
        """Ops that are given the same one share their state."""
        return self._states.setdefault(name, len(self._states) + 1)

    def embed(self, table: Weight, *, scale: float = 1.0, streams: int = 1) -> Value:
        return self._emit("embed", streams * table.columns, (), [table], scale=scale * table.scale)

    def input(self, width: int) -> Value:
        """The values that the caller gives with each row."""
        return self._emit("input", width)

    def replace(self, x: Value, *, placeholder: int, streams: int = 1) -> Value:
        """Overwrites each stream of the rows that carry an embedding. Other ops see `placeholder` there."""
        return self._emit("replace", x, heads=streams, boundary=placeholder)

    def ngram_embed(
        self, table: Weight, multipliers: list[int], offsets: list[int], sizes: list[int], *, boundary: int
    ) -> Value:
        constants = Weight.constant(multipliers, INT64), Weight.constant([offsets, sizes], INT64)
        return self._emit(
            "ngram_embed", len(sizes) * table.columns, (), [table, *constants], boundary=boundary
        )

    def angles(
        self,
        rates: ArrayLike,
        *,
        delay: int = 0,
        scale: float = 1.0,
        growth: float = 0,
        period: int = 0,
        axes: ArrayLike | None = None,
    ) -> Value:
        """Cosines and sines for `rotate`, at each row's position less `delay`.

        Their scale grows by `growth` times the logarithm of the number of `period`s that have begun.
        With `axes`, each pair turns by the row's place on its axis, which pictures move.
        """
        weight = Weight.constant(rates)
        return self._emit(
            "angles",
            2 * weight.columns,
            (),
            [weight, None if axes is None else Weight.constant(axes)],
            step=delay,
            scale=scale,
            growth=growth,
            window=period if growth else 0,
        )

    def norm(self, x: Value, weight: Weight, *, groups: int = 1, epsilon: float | None = None) -> Value:
        return self._emit("norm", x.width, [x], [weight], heads=groups, epsilon=epsilon or self._epsilon)

    def layer_norm(self, x: Value, weight: Weight, bias: Weight) -> Value:
        return self._emit("layer_norm", x.width, [x], [weight, bias])

    def project(self, x: Value, *weights: Weight, scale: float = 1.0, into: Value | None = None) -> Value:
        """The weights' results side by side, for each part of `x` that is as wide as they are."""
        parts = max(1, x.width // weights[0].columns)
        width = parts * sum(weight.rows for weight in weights)
        scales = [weight.scale for weight in weights]
        if len(set(scales)) == 1:
            return self._emit("project", into or width, [x], weights, scale=scale * scales[0], heads=parts)
        factors = np.tile(np.repeat(scales, [weight.rows for weight in weights]), parts)
        unscaled = self._emit("project", width, [x], weights, scale=scale, heads=parts)
        result = self.multiply(unscaled, Weight.constant(factors))
        return self.add(result, into=into) if into else result

    def project_heads(self, x: Value, weight: Weight) -> Value:
        """Each of the weight's matrices on its own part of `x`."""
        rows = weight.count * weight.rows
        stacked = replace(weight, count=1, rows=rows, stride=weight.count * weight.stride)
        return self._emit(
            "project", rows, [x], [stacked], scale=weight.scale, heads=weight.count, grouped=True
        )

    def pick(self, columns: ArrayLike, first: Value, second: Value | None = None) -> Value:
        """These columns of the two values, which are counted side by side."""
        order = Weight.constant(np.ravel(columns))
        return self._emit("join", order.columns, [first, second], [order], heads=1)

    def join(self, common: Value, parts: Value, *, count: int) -> Value:
        """Each of `count` parts, with `common` before it."""
        return self._emit("join", count * common.width + parts.width, [common, parts], heads=count)

    def add(self, term: Value | Weight, *, into: Value) -> Value:
        return (
            self._emit("add", into, [term])
            if isinstance(term, Value)
            else self._emit("add", into, (), [term])
        )

    def silu(self, x: Value) -> Value:
        return self._emit("silu", x.width, [x])

    def gelu(self, x: Value) -> Value:
        return self._emit("silu", x.width, [x], gelu=True)

    def biased_gelu(self, x: Value, bias: Weight, *, tanh: bool = False) -> Value:
        return self._emit("gelu", x.width, [x], [bias], tanh=tanh)

    def multiply(self, x: Value, factors: Value | Weight) -> Value:
        if isinstance(factors, Value):
            return self._emit("multiply", x.width, [x, factors])
        return self._emit("multiply", x.width, [x], [factors])

    def softcap(self, x: Value, limit: float) -> Value:
        return self._emit("softcap", x.width, [x], limit=limit)

    def rotate(
        self,
        x: Value,
        angles: Value,
        *,
        heads: int,
        width: int,
        norm: Weight | None = None,
        adjacent: bool = False,
    ) -> Value:
        """The first `width` values of each head of `x`, normed and turned."""
        return self._emit("rotate", heads * width, [x, angles], [norm], heads=heads, adjacent=adjacent)

    def convolve(
        self,
        x: Value,
        taps: Weight,
        *,
        dilation: int = 1,
        silu: bool = False,
        state: int = 0,
        into: Value | None = None,
    ) -> Value:
        return self._emit("convolve", into or x.width, [x], [taps], step=dilation, silu=silu, state=state)

    def delay(self, x: Value, *, state: int = 0) -> Value:
        """`x` at the position before, and zeros at the first."""
        return self.convolve(x, Weight.constant(np.tile([1, 0], (x.width, 1))), state=state)

    def store_blocks(self, keys: Value, *, block: int, state: int) -> None:
        """Keep the keys for a `select` in another program."""
        shape = {"step": block, "cache": self._selection_cache.id, "state": state}
        self.instructions.append(Instruction("select", None, [None, keys], (), shape))

    def store(self, k: Value, v: Value | None, *, key_heads: int, state: int) -> None:
        """Keep the keys and values for an `attend` in another program."""
        shape = {"key_heads": key_heads, "cache": self._cache.id, "state": state}
        self.instructions.append(Instruction("attend", None, [None, k, v], (), shape))

    def select(
        self,
        queries: Value,
        keys: Value,
        *,
        block: int,
        count: int,
        shares: Value | None = None,
        state: int = 0,
    ) -> Value:
        """The `count` best blocks of `block` positions, by their last's key. `shares` weigh the heads."""
        shape = {"heads": queries.width // keys.width, "step": block, "cache": self._selection_cache.id}
        return self._emit("select", count, [queries, keys, shares], (), state=state, **shape)

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value | int,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        selection: Value | None = None,
        block: int = 0,
        gate: Value | None = None,
        window: int = 0,
        sinks: Weight | None = None,
        state: int = 0,
    ) -> Value:
        """`gate` has a part for each head, whose last values gate that head.

        In latent attention `v` is a number: a value is that many of its key's first columns.
        With a `window`, a row sees only so many last positions, its own among them.
        """
        values, width = (None, heads * v) if isinstance(v, int) else (v, q.width)
        shape = {"heads": heads, "key_heads": key_heads, "step": block, "cache": self._cache.id}
        return self._emit(
            "attend",
            width,
            [q, k, values, selection, gate],
            [sinks],
            scale=scale,
            window=window,
            state=state,
            **shape,
        )

    def attend_all(self, q: Value, k: Value, v: Value, *, heads: int, scale: float) -> Value:
        """Attention both ways, among the rows that a sequence adds to the step. It keeps no state."""
        return self._emit("attend_all", q.width, [q, k, v], heads=heads, key_heads=heads, scale=scale)

    def gated_delta(
        self,
        qkv: Value,
        beta_alpha: Value,
        gate: Value,
        *,
        rates: Weight,
        biases: Weight,
        norm: Weight,
        key_heads: int,
        silu: bool = False,
        grouped: bool = False,
    ) -> Value:
        shape = {"heads": beta_alpha.width // 2, "key_heads": key_heads, "silu": silu, "grouped": grouped}
        return self._emit("gated_delta", gate.width, [qkv, beta_alpha, gate], [rates, biases, norm], **shape)

    def route(
        self,
        scores: Value,
        *,
        used: int,
        scale: float = 1.0,
        sigmoid: bool = False,
        bias: Weight | None = None,
        groups: int = 1,
        groups_used: int = 1,
    ) -> Value:
        """`bias` and groups go with `sigmoid`. They sway the choice of experts, and not their shares."""
        grouping = (
            {"in_groups": True, "heads": groups, "key_heads": groups_used} if groups_used < groups else {}
        )
        return self._emit("route", 2 * used, [scores], [bias], scale=scale, sigmoid=sigmoid, **grouping)

    def experts(
        self,
        x: Value,
        weights: tuple[Weight, Weight, Weight],
        *,
        routes: Value | None = None,
        gate: Value | None = None,
        scale: float = 1.0,
        biases: Sequence[ArrayLike] = (),
        gelu: bool = False,
        limit: float = 0,
        into: Value | None = None,
    ) -> Value:
        """SwiGLU with the weights gate, up and down: routed, or else one dense block.

        Routed experts may have `biases`, [experts, rows] for each weight. `limit` gives gpt-oss's SwiGLU.
        """
        scaled = weights if routes else weights[:2]
        terms = None
        if biases or any(weight.scales for weight in scaled):
            factors = np.ones((weights[0].count, 4 if routes else 2), np.float32)
            for column, weight in enumerate(scaled):
                factors[:, column] = weight.scales or 1
            terms = Weight.constant(np.hstack([factors, *biases]))
        return self._emit(
            "experts",
            into or weights[2].rows,
            [x, routes, gate],
            [*weights, terms],
            scale=scale if routes else scale * weights[2].scale,
            gelu=gelu,
            clamped=limit > 0,
            limit=limit,
        )

    def hyper_mix(self, streams: Value, gates: Value, *, count: int) -> Value:
        return self._emit("hyper_mix", streams.width // count, [streams, gates])

    def hyper_write(self, y: Value, shares: Value, *, into: Value) -> Value:
        return self._emit("hyper_write", into, [y, shares])

    def match_gate(self, keys: Value, queries: Value, value: Value) -> Value:
        return self._emit("match_gate", keys.width, [keys, queries, value], epsilon=1e-6)

    def gather(self, x: Value, *, joining: int = 1) -> Value:
        """The rows whose results are wanted, `joining` of them in each. Later ops run on those alone."""
        return self._emit("gather", joining * x.width, [x])

    @property
    def value_width(self) -> int:
        """Of the values that the caller gives with a row."""
        ops = (op for op in self.instructions if op.kind in ("input", "replace"))
        return next((op.out.width // op.parameters.get("heads", 1) for op in ops if op.out), 0)

    def allocate(self) -> tuple[list[int], list[int]]:
        """Values that are never live together share a buffer. Gives each value's, and their widths."""
        last_use = {v.buffer: i for i, op in enumerate(self.instructions) for v in (op.out, *op.inputs) if v}
        assigned: list[int] = []
        widths: list[int] = []
        busy_until: list[int] = []
        for i, op in enumerate(self.instructions):
            if op.out and op.out.buffer == len(assigned):
                width = self._widths[op.out.buffer]
                free = (b for b, until in enumerate(busy_until) if until < i and widths[b] == width)
                assigned.append(next(free, len(widths)))
                if assigned[-1] == len(widths):
                    widths.append(width)
                    busy_until.append(0)
                busy_until[assigned[-1]] = last_use[op.out.buffer]
        return assigned, widths
