"""Writes prompts.json: for each family, tokens at which no router or indexer is near a tie.

    cd tests && python -m data.families.prompts [NAME...]

Rounding breaks a tie either way, and in a random model the other expert or token gives quite another result.
strata only measures the margins here. The expected logits come from make.py, which runs after this.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from data.convert.peer import write_json
from data.families import seeded

from strata._binding.engine import Device, Engine, Work
from strata._gguf import open_pack
from strata.architectures import _describe
from strata.backends import NumpyBackend
from strata.backends._numpy import sigmoid
from strata.backends._table import Table
from strata.quant import convert, dequantize

CANDIDATES = 128


class Margins(NumpyBackend):
    """Notes the least gap between the last score that is chosen and the next, as a share of their spread."""

    ops_version = NumpyBackend.ops_version
    least = np.inf

    def prepare(self, op):
        return super().prepare(op) if op.kind in ("route", "select") else None

    def note(self, scores, chosen):
        if 0 < chosen < len(scores):
            falling = np.sort(scores)[::-1]
            self.least = min(self.least, (falling[chosen - 1] - falling[chosen]) / scores.std())

    def _route(self, op, step):
        scores = step.inputs[0][0]
        if op.sigmoid:
            scores = sigmoid(scores) + op.weights[0].floats()[0]
        if op.in_groups:
            groups = scores.reshape(op.heads, -1)
            totals = np.sort(groups)[:, -2:].sum(1)
            self.note(totals, op.key_heads)
            scores = groups[np.argsort(-totals)[: op.key_heads]].ravel()
        self.note(scores, op.width // 2)
        return super()._route(op, step)

    def _select(self, op, step):
        result, (span,) = super()._select(op, step), step.spans
        if op.width:
            queries, key, shares = (rows[0] for rows in step.inputs[:3])
            keys = dequantize(np.concatenate(span.pages), op.cache).reshape(-1, len(key))[: len(span.tokens)]
            self.note(np.maximum(keys @ queries.reshape(op.heads, -1).T, 0) @ shares, op.width)
        return result


def clear_prompt(path):
    margins, rng = Margins(), np.random.default_rng(0)
    _, program = _describe(open_pack(path), "f16")
    may_tie = any(op.kind in ("route", "select") for op in program.instructions)
    with closing(Engine(program, context=256, threads=1, devices=[Device(Table(margins))])) as engine:
        logits = np.empty((1, engine.vocabulary), np.float32)

        def extended(sequence, token):
            margins.least, fork = np.inf, sequence.fork()
            if engine.has_draft_head:
                engine.step([Work(fork, token, logits=logits, draft=True)])
            engine.step([Work(fork, token, logits=logits)])
            return margins.least, fork

        sequence = engine.sequence()
        for _ in range(seeded.LENGTH):
            tokens = rng.permutation(256).astype(np.int32)[: CANDIDATES if may_tie else 1, None]
            _, sequence = max((extended(sequence, token) for token in tokens), key=lambda pair: pair[0])
        return sequence.tokens().tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        paths = {
            name: convert(seeded.save(Path(work, name), name), Path(work, f"{name}.gguf"), format="F32")
            for name in sys.argv[1:] or json.loads((seeded.HERE / "checkpoints.json").read_text())
        }
        known = json.loads((seeded.HERE / "prompts.json").read_text())
        write_json(
            seeded.HERE / "prompts.json", known | {name: clear_prompt(path) for name, path in paths.items()}
        )
