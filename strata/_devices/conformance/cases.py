"""Small programs that put each op, format and awkward shape through a backend, to compare with NumPy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from strata._binding.blocks import dequantize
from strata._binding.engine import Device, Engine, Tokens, Work
from strata._binding.program import KvFormat, Program, Value, Weight
from strata._gguf import FORMATS, Format
from strata.backends._interface import Floats
from strata.backends._numpy import NumpyBackend
from strata.backends._table import Table

TOKENS = 211


@dataclass(frozen=True)
class Rows:
    """One sequence's part of a step. With `keep`, it is a verification batch of which that many rows stay."""

    sequence: int
    count: int
    decode: bool = False
    keep: int | None = None


# Prompts and decode rows, alone and mixed, across pages.
# Verification batches are kept in full, in part and not at all.
SCRIPT = (
    (Rows(0, 71),),
    (Rows(0, 1, True),),
    (Rows(1, 13), Rows(0, 3, True, keep=2)),
    (Rows(0, 8, True, keep=8), Rows(1, 2, True, keep=0), Rows(2, 1)),
    (Rows(1, 1, True), Rows(0, 190), Rows(2, 1, True)),
    (Rows(0, 5, True, keep=1),),
    (Rows(0, 1, True), Rows(1, 2)),
)


class Maker:
    """A program with random inputs and weights."""

    def __init__(self, kv: KvFormat) -> None:
        self.p = Program(epsilon=1e-6, kv=kv)
        self.rng = np.random.default_rng(0)

    def floats(self, *shape: int, mean: float = 0, spread: float = 1) -> Weight:
        return Weight.constant(self.rng.normal(mean, spread, shape))

    def input(self, width: int) -> Value:
        """A view with columns on both sides of it. Rounding to 8 bits leaves its values as they are."""
        codes = self.rng.normal(0, 40, (TOKENS, width)).round().clip(-127, 127)
        codes[:, ::32] = 127 * self.rng.choice([-1, 1], codes[:, ::32].shape)
        scales = 2.0 ** self.rng.integers(-7, -4, (TOKENS, -(-width // 32)))
        table = np.pad(codes * scales.repeat(32, 1)[:, :width], ((0, 0), (3, 2)), constant_values=99)
        return self.p.embed(Weight.constant(table)).split(3, width)[1]

    def matrix(self, format: Format, rows: int, columns: int, count: int = 1) -> Weight:
        """Random bytes reach every code and codebook entry. Blocks of a wild size are left out."""
        if format.block_weights == 1:
            values = self.rng.normal(0, columns**-0.5, count * rows * columns).astype(np.float32)
            narrow: dict[str, Any] = {
                "F32": values,
                "F16": values.astype(np.float16),
                "BF16": values.view(np.uint16)[1::2],
            }
            data = narrow[format.name].tobytes()
        else:
            blocks = self.rng.integers(0, 256, (4096, format.block_bytes), np.uint8)
            if format.name == "NVFP4":  # or hardly any block would have all four of its scales small
                blocks[:, :4] %= 24
            size = np.abs(dequantize(blocks, format.name)).max(1).astype(float) * columns**0.5
            data = self.rng.choice(
                blocks[(size > 0.5) & (size < 8)], count * rows * columns // format.block_weights
            ).tobytes()
        return Weight(format, count, rows, columns, len(data) // count, data)


Script: TypeAlias = Sequence[Sequence[Rows]]


def _values(engine: Engine, tokens: Tokens) -> Floats | None:
    """Random ones, for the rows that need them."""
    if not engine.value_width:
        return None
    count = np.count_nonzero(tokens < 0) if engine.takes_embeddings else len(tokens)
    return np.random.default_rng(np.abs(tokens)).standard_normal((count, engine.value_width), np.float32)


def play(engine: Engine, steps: Iterable[Sequence[tuple[Rows, Tokens]]], joining: int = 1) -> Floats:
    """The results of all rows, of which the program joins `joining` into one."""
    sequences, results = [engine.sequence() for _ in range(3)], []
    for step in steps:
        works = []
        for rows, tokens in step:
            results.append(np.empty((rows.count // joining, engine.vocabulary), np.float32))
            marks: dict[str, Any] = {"decode": rows.decode, "tentative": rows.keep is not None}
            marks["values"] = _values(engine, tokens)
            works.append(Work(sequences[rows.sequence], tokens, logits=results[-1], **marks))
        engine.step(works)
        for (rows, _), work in zip(step, works, strict=True):
            if rows.keep is not None:
                work.sequence.keep(len(work.sequence) - rows.count + rows.keep)
    return np.vstack(results)


@dataclass(frozen=True)
class Case:
    """`tolerance` bounds each row's error as a share of its length."""

    build: Callable[[Maker], Value | None]  # None: it has gathered its own result
    tolerance: float = 2e-5
    kv: KvFormat = "f16"
    script: Script = SCRIPT
    joining: int = 1  # rows in each result

    def program(self) -> Program:
        maker = Maker(self.kv)
        if result := self.build(maker):
            maker.p.gather(result)
        return maker.p

    def steps(self) -> Iterator[list[tuple[Rows, Tokens]]]:
        rng = np.random.default_rng(1)
        return (
            [(rows, rng.integers(TOKENS, size=rows.count, dtype=np.int32)) for rows in step]
            for step in self.script
        )

    def open(self, program: Program, **device: Any) -> closing[Engine]:
        sizes = [sum(rows.count for rows in step) for step in self.script]
        most = max(256, *sizes)
        return closing(
            Engine(program, context=max(512, sum(sizes)), max_rows=most, max_outputs=most, **device)
        )

    def run(self, **device: Any) -> Floats:
        with self.open(self.program(), **device) as engine:
            return play(engine, self.steps(), self.joining)

    def expected(self) -> Floats:
        return self.run(devices=[Device(Table(NumpyBackend()))])

    def error(self, found: Floats, expected: Floats) -> float:
        return float(np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))

    def agrees(self, found: Floats, expected: Floats) -> bool:
        return self.error(found, expected) <= self.tolerance


def _project(m: Maker, format: Format, rows: int, columns: int) -> Value:
    return m.p.project(m.input(columns), m.matrix(format, rows, columns), scale=0.7)


def _mixed_project(m: Maker) -> Value:
    parts = [
        m.matrix(FORMATS[name], rows, 512)
        for name, rows in (("Q4_K", 65), ("BF16", 3), ("Q6_K", 17), ("Q5_K", 1))
    ]
    return m.p.project(m.input(512), *parts, into=m.input(86))


def _experts(m: Maker, names: tuple[str, str, str], width: int, hidden: int, count: int) -> Value:
    gate, up, down = (FORMATS[name] for name in names)
    weights = (
        m.matrix(gate, hidden, width, count),
        m.matrix(up, hidden, width, count),
        m.matrix(down, 70, hidden, count),
    )
    if count == 1:
        return m.p.experts(m.input(width), weights, gate=m.input(1), scale=0.5)
    routes = m.p.route(m.p.embed(m.floats(TOKENS, count)), used=3)
    return m.p.experts(
        m.input(width), weights, routes=routes, into=m.p.embed(m.floats(TOKENS, 70, spread=1e-3))
    )


def _scaled(m: Maker, name: str, rows: int, columns: int, count: int = 1) -> Weight:
    return replace(m.matrix(FORMATS[name], rows, columns, count), scales=tuple(m.rng.uniform(0.3, 2, count)))


def _scaled_experts(
    m: Maker, name: str, *, shared: bool = False, biased: bool = False, **activation: Any
) -> Value:
    def block(count: int) -> tuple[Weight, Weight, Weight]:
        return (
            _scaled(m, name, 64, 128, count),
            _scaled(m, name, 64, 128, count),
            _scaled(m, name, 70, 64, count),
        )

    x = m.input(128)
    into = m.p.embed(m.floats(TOKENS, 70, spread=1e-3))
    routes = m.p.route(m.p.embed(m.floats(TOKENS, 7)), used=3)
    if shared:
        m.p.experts(x, block(1), into=into, **activation)
    biases = [m.rng.normal(0, 1, (7, rows)) for rows in (64, 64, 70)] if biased else []
    return m.p.experts(x, block(7), routes=routes, biases=biases, into=into, **activation)


def _attend_within(m: Maker, window: int, width: int = 64, sinks: bool = False) -> Value:
    q, k, v = m.input(6 * width), m.input(2 * width), m.input(2 * width)
    extras: dict[str, Any] = {"window": window, "sinks": m.floats(6, mean=2, spread=2) if sinks else None}
    return m.p.attend(q, k, v, heads=6, key_heads=2, scale=0.5 * width**-0.5, **extras)


def _route_in_groups(m: Maker) -> Value:
    scores = m.p.embed(m.floats(TOKENS, 42))
    bias = m.floats(42, mean=-0.6, spread=0.2)
    return m.p.route(scores, used=5, sigmoid=True, bias=bias, groups=6, groups_used=2)


def _select(m: Maker, block: int, count: int, weighted: bool = False) -> Value:
    return m.p.select(
        m.input(5 * 40), m.input(40), block=block, count=count, shares=m.input(5) if weighted else None
    )


def _project_heads(m: Maker, name: str, rows: int, columns: int) -> Value:
    return m.p.project_heads(m.input(3 * columns), m.matrix(FORMATS[name], rows, columns, 3))


def _attend_latent(m: Maker, heads: int, width: int, values: int, sparse: bool) -> Value:
    q, k = m.input(heads * width), m.input(width)
    extras: dict[str, Any] = {"selection": _select(m, 1, 67, weighted=True), "block": 1} if sparse else {}
    return m.p.attend(q, k, values, heads=heads, key_heads=1, scale=0.5 * width**-0.5, **extras)


def _attend(m: Maker, heads: int, key_heads: int, width: int, sparse: bool) -> Value:
    q, k, v = m.input(heads * width), m.input(key_heads * width), m.input(key_heads * width)
    extras: dict[str, Any] = (
        {"selection": _select(m, 4, 9), "block": 4, "gate": m.input(2 * heads * width)} if sparse else {}
    )
    return m.p.attend(q, k, v, heads=heads, key_heads=key_heads, scale=0.5 * width**-0.5, **extras)


def _mix_and_keep_gates(m: Maker) -> Value:
    """A backend that fuses the product with the mix must still write the gates."""
    streams, x = m.input(128), m.input(64)
    gates = m.p.project(x, m.matrix(FORMATS["Q8_0"], 128, 64))
    return m.p.join(m.p.hyper_mix(streams, gates, count=4), gates, count=1)


def _gated_delta(m: Maker, heads: int, key_heads: int, width: int, **flags: Any) -> Value:
    qkv, beta_alpha, gate = (
        m.input((heads + 2 * key_heads) * width),
        m.input(2 * heads),
        m.input(heads * width),
    )
    weights: dict[str, Any] = {
        "rates": m.floats(heads, mean=-0.3, spread=0.05),
        "biases": m.floats(heads),
        "norm": m.floats(width),
    }
    return m.p.gated_delta(qkv, beta_alpha, gate, **weights, key_heads=key_heads, **flags)


def _embed(m: Maker, format: Format, columns: int) -> Value:
    return m.p.embed(m.matrix(format, TOKENS, columns), scale=3, streams=2)


def _rotate(m: Maker, normed: bool) -> Value:
    angles = m.p.angles(m.rng.uniform(0, 1, 7), delay=3, scale=1.1)
    return m.p.rotate(
        m.input(3 * 21), angles, heads=3, width=18, norm=m.floats(18) if normed else None, adjacent=not normed
    )


def _biased_gelu(m: Maker, tanh: bool) -> Value:
    return m.p.biased_gelu(m.p.embed(m.floats(TOKENS, 43, spread=3)), m.floats(43), tanh=tanh)


def _layer_norm(m: Maker, width: int) -> Value:
    x = m.p.add(m.floats(width, mean=9), into=m.input(width))  # the mean is far larger than the spread
    return m.p.layer_norm(x, m.floats(width), m.floats(width))


def _ngrams(m: Maker) -> Value:
    table = m.matrix(FORMATS["IQ4_NL"], 100, 32)
    return m.p.ngram_embed(
        table, [2**61 + 1, 20109073645365, 77], [0, 23, 52, 83], [23, 29, 31, 17], boundary=5
    )


def cases() -> dict[str, Case]:
    found = {
        "norm": Case(lambda m: m.p.norm(m.input(37), m.floats(37))),
        "norm in groups": Case(lambda m: m.p.norm(m.input(60), m.floats(60), groups=3)),
        "norm with a shared weight": Case(lambda m: m.p.norm(m.input(60), m.floats(20), groups=3)),
        "add": Case(lambda m: m.p.add(m.floats(13), into=m.p.add(m.input(13), into=m.input(13)))),
        "silu": Case(lambda m: m.p.silu(m.p.embed(m.floats(TOKENS, 43, spread=40)))),
        "angles": Case(lambda m: m.p.angles(m.rng.uniform(0, 1, 7), delay=3, scale=1.1), 1e-4),
        "rotate halves": Case(partial(_rotate, normed=True)),
        "rotate neighbours": Case(partial(_rotate, normed=False)),
        "ngram_embed": Case(_ngrams),
        "convolve": Case(lambda m: m.p.convolve(m.input(531), m.floats(531, 4), silu=True)),
        "convolve, dilated": Case(
            lambda m: m.p.convolve(m.input(9), m.floats(9, 4), dilation=3, into=m.input(9))
        ),
        "select": Case(partial(_select, block=4, count=7), 0),
        "select single tokens": Case(partial(_select, block=1, count=40), 0, "int8"),
        "route": Case(lambda m: m.p.route(m.input(37), used=5, scale=2.5)),
        "route, ten of many": Case(lambda m: m.p.route(m.input(600), used=10)),
        "route, most of them": Case(lambda m: m.p.route(m.input(50), used=40)),
        "route by sigmoids": Case(
            lambda m: m.p.route(
                m.p.embed(m.floats(TOKENS, 37)),
                used=5,
                scale=2.5,
                sigmoid=True,
                bias=m.floats(37, mean=-0.6, spread=0.2),
            )
        ),
        "route by sigmoids, unbiased": Case(lambda m: m.p.route(m.input(37), used=5, sigmoid=True)),
        "select by weighted heads": Case(partial(_select, block=1, count=40, weighted=True), 0),
        "select by weighted heads, int8": Case(partial(_select, block=1, count=40, weighted=True), 0, "int8"),
        "join, picking": Case(lambda m: m.p.pick(m.rng.integers(32, size=300), m.input(11), m.input(21))),
        "join, picking from one": Case(lambda m: m.p.pick([10, 0, 0, 4], m.input(11))),
        "project, grouped": Case(partial(_project_heads, name="Q8_0", rows=150, columns=192)),
        "project, grouped floats": Case(partial(_project_heads, name="F16", rows=7, columns=45)),
        "gated_delta, grouped": Case(
            partial(_gated_delta, heads=6, key_heads=2, width=32, grouped=True), 1e-4
        ),
        "join": Case(lambda m: m.p.join(m.input(11), m.input(21), count=3)),
        "project, in parts": Case(lambda m: m.p.project(m.input(192), m.matrix(FORMATS["Q8_0"], 19, 64))),
        "hyper_mix": Case(lambda m: m.p.hyper_mix(m.input(57), m.input(57), count=3)),
        "hyper_mix, gates read again": Case(_mix_and_keep_gates),
        "hyper_write": Case(lambda m: m.p.hyper_write(m.input(19), m.input(3), into=m.input(57))),
        "match_gate": Case(lambda m: m.p.match_gate(m.input(57), m.input(57), m.input(19)), 1e-4),
        "gated_delta": Case(partial(_gated_delta, heads=4, key_heads=2, width=128, silu=False), 1e-4),
        "gated_delta, odd": Case(partial(_gated_delta, heads=3, key_heads=1, width=21, silu=True), 1e-4),
        "project, small floats": Case(
            lambda m: m.p.project(m.p.embed(m.floats(TOKENS, 320)), m.matrix(FORMATS["BF16"], 37, 320)), 1e-4
        ),
        "project, mixed formats": Case(_mixed_project),
        "experts, floats": Case(
            partial(_experts, names=("F32", "BF16", "F16"), width=45, hidden=77, count=7)
        ),
        # The hidden activations of these are rounded to 8 bits.
        "experts, quantized": Case(
            partial(_experts, names=("IQ3_S", "IQ2_S", "IQ4_NL"), width=256, hidden=160, count=9), 0.03
        ),
        "experts, wide": Case(
            partial(_experts, names=("IQ3_XXS", "IQ2_S", "Q8_0"), width=1792, hidden=32, count=4), 0.03
        ),
        "experts, dense": Case(
            partial(_experts, names=("Q4_K", "Q4_K", "Q6_K"), width=256, hidden=256, count=1), 0.03
        ),
        "experts, scaled and shared": Case(partial(_scaled_experts, name="NVFP4", shared=True), 0.03),
        "experts, biased and clamped": Case(partial(_scaled_experts, name="F32", biased=True, limit=1.5)),
        "experts, gelu": Case(partial(_scaled_experts, name="F16", shared=True, gelu=True)),
        "gelu": Case(lambda m: m.p.gelu(m.p.embed(m.floats(TOKENS, 43, spread=4)))),
        "gelu, biased": Case(partial(_biased_gelu, tanh=False)),
        "gelu, biased, by tanh": Case(partial(_biased_gelu, tanh=True)),
        "layer_norm": Case(partial(_layer_norm, width=37)),
        "layer_norm, wide": Case(partial(_layer_norm, width=1152)),
        "multiply": Case(lambda m: m.p.multiply(m.p.multiply(m.input(13), m.floats(13)), m.input(13))),
        "softcap": Case(lambda m: m.p.softcap(m.p.embed(m.floats(TOKENS, 43, spread=40)), 30)),
        "angles that grow": Case(lambda m: m.p.angles(m.rng.uniform(0, 1, 7), growth=0.3, period=50), 1e-4),
        "route in groups": Case(_route_in_groups),
        "attend in a window": Case(partial(_attend_within, window=21), kv="int8"),
        "attend in a window, with sinks": Case(partial(_attend_within, window=128, sinks=True)),
        "attend with sinks, wide heads": Case(
            partial(_attend_within, window=0, width=512, sinks=True), kv="int8"
        ),
    }
    for name, format in FORMATS.items():
        narrow, wide = (
            (45, 1101)
            if format.block_weights == 1
            else (format.block_weights, 1280 + format.block_weights % 256)
        )
        found[f"project {name}"] = Case(partial(_project, format=format, rows=71, columns=wide))
        found[f"project {name}, small"] = Case(partial(_project, format=format, rows=5, columns=narrow), 1e-4)
        found[f"embed {name}"] = Case(partial(_embed, format=format, columns=narrow))
    kv: KvFormat
    for kv in ("int8", "f16"):
        for shape in ((9, 3, 64, False), (2, 2, 20, False), (10, 2, 96, True), (12, 1, 256, True)):
            heads, key_heads, width, sparse = shape
            build = partial(_attend, heads=heads, key_heads=key_heads, width=width, sparse=sparse)
            # A value that lies between two int8 codes may round either way.
            found[f"attend {kv} {shape}"] = Case(build, 2e-5 if kv == "f16" or width % 32 == 0 else 0.02, kv)
        for latent in ((3, 64, 40, False), (35, 576, 512, True)):
            heads, width, values, sparse = latent
            build = partial(_attend_latent, heads=heads, width=width, values=values, sparse=sparse)
            found[f"attend {kv} latent {latent}"] = Case(build, kv=kv)
    return found
