"""Ops at the shapes and in the formats of Qwen3.8-Flash-Next's IQ3_S pack."""

from functools import partial
from typing import Any

from strata._binding.program import KvFormat, Value
from strata._devices.conformance.cases import SCRIPT, TOKENS, Case, Maker, Rows
from strata._gguf import FORMATS

WIDTH, STREAMS, RANK, HIDDEN, VOCABULARY = 2560, 4, 320, 640, 248320
WIDE = STREAMS * WIDTH

LARGE_STEP = (*SCRIPT, (Rows(2, 700),))
PAST_THE_INDEXERS_BUDGET = (*SCRIPT, (Rows(0, 2000),), (Rows(0, 4, True, keep=3), Rows(1, 1, True)))
FEW_ROWS = ((Rows(0, 20),), (Rows(0, 1, True),), (Rows(0, 4, True, keep=2), Rows(1, 1, True)))

# The columns, and then the format and rows of each matrix.
_PRODUCTS: dict[str, tuple[Any, ...]] = {
    "hyper down": (WIDE, ("BF16", RANK), ("BF16", STREAMS)),
    "hyper up": (RANK, ("BF16", WIDE)),
    "router": (WIDTH, ("BF16", 512), ("BF16", 1)),
    "indexer": (WIDTH, ("BF16", 512), ("BF16", 128)),
    "n-grams": (WIDTH, ("BF16", WIDE), ("BF16", WIDTH)),
    "delta in Q6_K Q5_K": (WIDTH, ("Q6_K", WIDE), ("Q5_K", 6144), ("BF16", 48), ("BF16", 48)),
    "delta in IQ4_XS Q4_K": (WIDTH, ("IQ4_XS", WIDE), ("Q4_K", 6144), ("BF16", 48), ("BF16", 48)),
    "attention in": (WIDTH, ("Q6_K", 12288), ("IQ4_XS", 512), ("Q5_K", 512)),
    **{f"out {name}": (6144, (name, WIDTH)) for name in ("Q4_K", "Q5_K", "Q6_K", "Q8_0")},
}
# The formats of gate and up and of down, and the number of experts. NumPy needs a minute for all 512.
_EXPERTS = (
    ("IQ2_S", "IQ4_NL", 512),
    ("IQ2_S", "Q2_0", 32),
    ("IQ3_XXS", "IQ4_NL", 32),
    ("IQ3_XXS", "Q2_0", 32),
    ("IQ3_S", "IQ4_NL", 32),
    ("IQ3_S", "Q2_0", 32),
    ("IQ4_XS", "IQ4_NL", 32),
    ("Q8_0", "Q8_0", 32),
    ("Q4_K", "IQ4_NL", 1),
    ("Q5_K", "IQ4_NL", 1),
    ("IQ4_XS", "IQ4_NL", 1),
    ("Q6_K", "Q8_0", 1),
)


def _project(m: Maker, columns: int, parts: list[tuple[str, int]]) -> Value:
    return m.p.project(m.input(columns), *(m.matrix(FORMATS[name], rows, columns) for name, rows in parts))


def _experts(m: Maker, up: str, down: str, count: int) -> Value:
    weights = (
        m.matrix(FORMATS[up], HIDDEN, WIDTH, count),
        m.matrix(FORMATS[up], HIDDEN, WIDTH, count),
        m.matrix(FORMATS[down], WIDTH, HIDDEN, count),
    )
    if count == 1:
        return m.p.experts(m.input(WIDTH), weights, gate=m.input(1))
    return m.p.experts(m.input(WIDTH), weights, routes=m.p.route(m.p.embed(m.floats(TOKENS, count)), used=10))


def _select(m: Maker) -> Value:
    return m.p.select(m.input(4 * 128), m.input(128), block=4, count=512)


def _attend(m: Maker) -> Value:
    q, k, v = m.input(24 * 256), m.input(2 * 256), m.input(2 * 256)
    sparse: dict[str, Any] = {"selection": _select(m), "block": 4, "gate": m.input(2 * 24 * 256)}
    return m.p.attend(q, k, v, heads=24, key_heads=2, scale=0.5 / 16, **sparse)


def _gated_delta(m: Maker) -> Value:
    inputs = m.input(WIDE), m.input(2 * 48), m.input(48 * 128)
    rates = m.floats(48, mean=-0.3, spread=0.05)
    return m.p.gated_delta(*inputs, rates=rates, biases=m.floats(48), norm=m.floats(128), key_heads=16)


def _rotate(m: Maker) -> Value:
    angles = m.p.angles([1e7 ** (-pair / 32) for pair in range(32)])
    return m.p.rotate(m.input(24 * 512), angles, heads=24, width=256, norm=m.floats(256))


def _ngrams(m: Maker) -> Value:
    table, multipliers = m.matrix(FORMATS["IQ4_NL"], 1616, 160), [23703573157769, 20109073645365, 77]
    return m.p.ngram_embed(table, multipliers, list(range(0, 1616, 101)), [101] * 16, boundary=5)


def cases() -> dict[str, Case]:
    large = partial(Case, script=LARGE_STEP)
    found = {
        "embed": large(lambda m: m.p.embed(m.matrix(FORMATS["IQ4_XS"], TOKENS, WIDTH), streams=STREAMS)),
        "ngram_embed": large(_ngrams),
        "norm": large(lambda m: m.p.norm(m.input(WIDE), m.floats(WIDE), groups=STREAMS)),
        "silu": large(lambda m: m.p.silu(m.input(RANK))),
        "add": large(lambda m: m.p.add(m.input(WIDE), into=m.input(WIDE))),
        "join": large(lambda m: m.p.join(m.input(WIDTH), m.input(WIDE), count=STREAMS)),
        "hyper_mix": large(lambda m: m.p.hyper_mix(m.input(WIDE), m.input(WIDE), count=STREAMS)),
        "hyper_write": large(lambda m: m.p.hyper_write(m.input(WIDTH), m.input(STREAMS), into=m.input(WIDE))),
        "match_gate": large(lambda m: m.p.match_gate(m.input(WIDE), m.input(WIDE), m.input(WIDTH)), 1e-4),
        "rotate": large(_rotate),
        "convolve": large(lambda m: m.p.convolve(m.input(WIDE), m.floats(WIDE, 4), silu=True)),
        "convolve, dilated": large(
            lambda m: m.p.convolve(
                m.input(WIDE), m.matrix(FORMATS["F16"], WIDE, 4), dilation=3, silu=True, into=m.input(WIDE)
            )
        ),
        "gated_delta": large(_gated_delta, 1e-4),
        "route": large(lambda m: m.p.route(m.p.embed(m.floats(TOKENS, 512)), used=10)),
        "project, logits": Case(
            partial(_project, columns=WIDTH, parts=[("Q6_K", VOCABULARY)]), script=FEW_ROWS
        ),
    }
    for name, (columns, *parts) in _PRODUCTS.items():
        found[f"project, {name}"] = large(partial(_project, columns=columns, parts=parts))
    for up, down, count in _EXPERTS:
        found[f"experts {up} {down}, {count}"] = large(partial(_experts, up=up, down=down, count=count), 0.03)
    kv: KvFormat
    for kv in ("int8", "f16"):
        found[f"select {kv}"] = Case(_select, 0, kv, PAST_THE_INDEXERS_BUDGET)
        found[f"attend {kv}"] = Case(_attend, kv=kv, script=PAST_THE_INDEXERS_BUDGET)
    return found
