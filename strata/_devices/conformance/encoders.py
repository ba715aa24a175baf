"""Cases for the ops of pictures and encoders that need more of a step than its tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from strata._binding.engine import Tokens
from strata._binding.program import Value
from strata._devices.conformance.cases import TOKENS, Case, Maker, Rows

# Spans that end inside a tile of queries, at the end of a tile of keys, and after several of each.
_PROMPTS = ((Rows(0, 1),), (Rows(1, 13), Rows(0, 64), Rows(2, 2)), (Rows(0, 33), Rows(1, 203)))
_FOURS = ((Rows(0, 4),), (Rows(1, 12), Rows(0, 72), Rows(2, 8)))


@dataclass(frozen=True)
class WithEmbeddings(Case):
    """Most of its prompt rows carry an embedding, and move along the axes at random."""

    def steps(self) -> Iterator[list[tuple[Rows, Tokens]]]:
        for step in super().steps():
            yield [(rows, tokens if rows.decode else _mostly_embedded(tokens)) for rows, tokens in step]


def _mostly_embedded(tokens: Tokens) -> Tokens:
    return np.where(tokens % 4 < 3, tokens - 4 * TOKENS, tokens)  # the lowest two bits stay


def _replace(m: Maker) -> Value:
    return m.p.replace(m.input(3 * 19), placeholder=7, streams=3)


def _angles(m: Maker, delay: int) -> Value:
    m.p.replace(m.input(1), placeholder=7)
    return m.p.angles(m.rng.uniform(0, 1, 7), delay=delay, scale=1.1, axes=[0, 1, 2, 0, 1, 2, 1])


def _attend_all(m: Maker, heads: int, width: int) -> Value:
    q, k, v = (m.input(heads * width) for _ in range(3))
    return m.p.attend_all(q, k, v, heads=heads, scale=0.5 * width**-0.5)


def _gather(m: Maker) -> None:
    m.p.gather(m.input(19), joining=4)


def cases() -> dict[str, Case]:
    found = {
        "input": Case(lambda m: m.p.input(37), 0, script=_PROMPTS),
        "replace": WithEmbeddings(_replace, 0),
        "angles on axes": WithEmbeddings(partial(_angles, delay=0), 1e-4),
        "angles on axes, delayed": WithEmbeddings(partial(_angles, delay=63), 1e-4),
        "gather, joining": Case(_gather, 0, script=_FOURS, joining=4),
    }
    for heads, width in ((3, 32), (2, 64), (2, 72), (1, 21)):
        build = partial(_attend_all, heads=heads, width=width)
        found[f"attend_all ({heads}, {width})"] = Case(build, script=_PROMPTS)
    return found
