"""Ways to reach the same results: those of the last rows of one text."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from strata._binding.engine import Engine, Sequence, Tokens, Work
from strata._devices.conformance.cases import TOKENS
from strata.backends._interface import Floats

Scenario: TypeAlias = Callable[[Engine], Floats]

TEXT, OTHER = np.random.default_rng(2).integers(TOKENS, size=(2, 69), dtype=np.int32)
START, END = TEXT[:-8], TEXT[-8:]  # the end crosses into a new page


def _work(engine: Engine, sequence: Sequence, tokens: Tokens, **marks: Any) -> Work:
    return Work(sequence, tokens, logits=np.empty((len(tokens), engine.vocabulary), np.float32), **marks)


def _feed(engine: Engine, sequence: Sequence, tokens: Tokens, **marks: Any) -> Floats:
    engine.step([work := _work(engine, sequence, tokens, **marks)])
    assert work.logits is not None
    return work.logits


def _started(engine: Engine, tokens: Tokens = START) -> Sequence:
    engine.step([Work(sequence := engine.sequence(), tokens)])
    return sequence


def in_one_step(engine: Engine) -> Floats:
    logits = np.empty((len(END), engine.vocabulary), np.float32)
    engine.step([Work(engine.sequence(), TEXT, logits=logits)])
    return logits


def token_by_token(engine: Engine) -> Floats:
    sequence = _started(engine)
    return np.vstack([_feed(engine, sequence, token, decode=True) for token in END[:, None]])


def through_verification(engine: Engine) -> Floats:
    """Each verification batch ends in wrong drafts, which are taken back."""
    sequence, found = _started(engine), []
    for kept in np.split(END, [0, 3, 4]):
        logits = _feed(engine, sequence, np.r_[kept, OTHER[:3]], decode=True, tentative=True)
        sequence.keep(len(sequence) - 3)
        found.append(logits[:-3])
    return np.vstack(found)


def beside_a_fork(engine: Engine) -> Floats:
    """The fork writes first, to the page and the state that the two share."""
    sequence = _started(engine)
    _feed(engine, sequence.fork(), OTHER[:2])
    ours = _work(engine, sequence, END, decode=True)
    others = [_work(engine, sequence.fork(), OTHER[i : 2 * i], decode=True) for i in range(1, 9)]
    engine.step([_work(engine, sequence.fork(), OTHER[:45]), *others[:3], ours, *others[3:]])
    assert ours.logits is not None
    return ours.logits


def from_a_snapshot(engine: Engine) -> Floats:
    work = Work(engine.sequence(), np.r_[START, OTHER], snapshot_rows=[1, len(START) - 2, len(START)])
    engine.step([work])
    return _feed(engine, work.snapshots[-1], END)


def after_an_export(engine: Engine) -> Floats:
    """The export holds a verification batch that has yet to be replayed."""
    sequence = _started(engine, START[:-2])
    _feed(engine, sequence, np.r_[START[-2:], OTHER[:3]], decode=True, tentative=True)
    sequence.keep(len(START))
    return _feed(engine, engine.restore(sequence.export()), END)


def greedy_reply(engine: Engine, **drafters: Any) -> Tokens:
    """The tokens that the engine's own loop picks after `START`."""
    sampler, sequence = engine.sampler(max_tokens=len(END), **drafters), engine.sequence()
    engine.step([Work(sequence, START, sampler)])
    engine.decode([sequence], [sampler])
    return np.array([*sequence.tokens()[len(START) :], sampler.last], np.int32)


def results_along(engine: Engine, reply: Tokens) -> Floats:
    """The logits from which each of the reply's tokens is picked."""
    return _feed(engine, _started(engine, START[:-1]), np.r_[START[-1:], reply[:-1]])


def of_the_draft_head(engine: Engine) -> Floats:
    return _feed(engine, _started(engine), END[:3], draft=True)


STATE: dict[str, Scenario] = {
    "extend": token_by_token,
    "keep": through_verification,
    "fork": beside_a_fork,
    "snapshot": from_a_snapshot,
    "export": after_an_export,
}
