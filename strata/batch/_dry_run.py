"""`dry_run`: what a job would read, without running the model."""

import os
from contextlib import closing
from dataclasses import dataclass
from typing import Unpack

from strata._model import Model
from strata.batch._corpus import Corpus
from strata.batch._documents import Sources, Unreadable
from strata.batch._job import own_files
from strata.batch._prompts import Prompts, whole
from strata.batch._questions import AnswerOptions, Overflow, Questions, Survey


@dataclass(frozen=True, slots=True)
class Estimate:
    """`tokens` counts each readable document once, with its questions. One of `room` tokens fits them all.

    `too_long` has the tokens of each that does not, and `unreadable` the reason for each that has no text.
    """

    documents: int
    tokens: int
    room: int
    too_long: dict[str, int]
    unreadable: dict[str, str]


def dry_run(
    model: Model,
    documents: Sources,
    questions: Questions,
    *,
    out: str | os.PathLike[str] | None = None,
    system: str | None = None,
    overflow: Overflow = "error",
    **options: Unpack[AnswerOptions],
) -> Estimate:
    """Extract and count the documents of a job. `out` is neither read nor written, nor taken for one."""
    if not isinstance(model, Model):
        raise TypeError(f"a dry run needs a Model, not {type(model).__name__}")
    prompts = Prompts(model._runtime, Survey.check(questions, system, overflow, options))
    room = min(map(prompts.spare, prompts.asking))
    asking = prompts.frame + sum(prompts.asking.values())
    count = total = 0
    too_long = {}
    unreadable = {}
    with closing(Corpus(documents, own_files(out)).read()) as items:
        for item in items:
            count += 1
            if isinstance(item, Unreadable):
                unreadable[item.id] = item.error
                continue
            tokens = prompts.count(whole(item.text))
            total += tokens + asking
            if tokens > room:
                too_long[item.id] = tokens
    return Estimate(count, total, room, too_long, unreadable)
