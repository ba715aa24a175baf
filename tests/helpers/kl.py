"""How far predictions lie from those that transformers stored, for prompt rows and for decode rows."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from helpers import DATA
from strata._binding.engine import Engine, Work
from strata._gguf import open_pack
from strata.architectures import _describe

NUMPY_LIMIT = 1e-5
CPU_LIMITS = {"mini": 2e-3, "smollm": 6e-3, "granite": 1.5e-2}  # with F16 KV; int8 KV has twice these


class Text(NamedTuple):
    ids: np.ndarray
    top_ids: np.ndarray
    top_logprobs: np.ndarray

    def first(self, count):
        return Text(*(array[:count] for array in self))

    def kl(self, logits, start=0):
        """For each row from `start` on, over the stored best tokens and one bucket for all the others."""
        rows = slice(start, start + len(logits))
        weights = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
        found = np.take_along_axis(weights, self.top_ids[rows], 1) / weights.sum(1, keepdims=True)
        stored = np.exp(self.top_logprobs[rows], dtype=np.float64)
        # Rounding can leave a confident row's bucket at zero or below.
        p, q = (np.c_[top, 1 - top.sum(1)].clip(1e-12) for top in (stored, found))
        return (p * np.log(p / q)).sum(1)


def texts(model):
    path = DATA / ("flash-next-mini/reference.npz" if model == "mini" else f"transformers/{model}.npz")
    with np.load(path) as stored:
        return {
            name: Text(
                np.int32([*stored[f"{name}.prompt_ids"], *stored.get(f"{name}.greedy_ids", ())]),
                stored[f"{name}.top_ids"],
                stored[f"{name}.top_logprobs"],
            )
            for name in stored["names"].tolist()
        }


def open_engine(path, kv="f16", **options):
    """A context manager."""
    _, program = _describe(open_pack(path), kv)
    return closing(Engine(program, **{"context": 2048, "max_outputs": 512, **options}))


def rows_of(engine, sequence, tokens, **marks):
    """Work that keeps the logits of all its rows."""
    return Work(sequence, tokens, logits=np.empty((len(tokens), engine.vocabulary), np.float32), **marks)


def feed(engine, sequence, tokens, **marks):
    work = rows_of(engine, sequence, tokens, **marks)
    engine.step([work])
    return work.logits


def prompt_kl(model, texts):
    return np.concatenate([text.kl(model.logits(text.ids)) for text in texts]).mean()


def decode_kl(engine, texts):
    """Each text takes one token a step. They share the steps, which saves time and changes no decode row."""
    sequences = [(text, engine.sequence()) for text in texts]
    found = []
    for t in range(max(len(text.ids) for text in texts)):
        live = [
            (text, rows_of(engine, sequence, text.ids[t : t + 1], decode=True))
            for text, sequence in sequences
            if t < len(text.ids)
        ]
        engine.step([work for _, work in live])
        found += [text.kl(work.logits, t) for text, work in live]
    return np.mean(found)


def reported_kl(cold, logprob):
    """Over the reported tokens, and one bucket for the rest."""
    p = np.exp(cold[list(logprob.top)])
    q = np.exp(list(logprob.top.values()))
    p, q = (np.append(odds, max(1 - odds.sum(), 1e-6)) for odds in (p, q))
    return np.sum(p * np.log(p / q))


def mean_kl(expected, found):
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in map(np.float64, (expected, found)))
    return (np.exp(p) * (p - q)).sum(1).mean()
