"""`dry_run`: what a job would read, without running the model."""

import os
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Unpack

from strata._model import Model
from strata.batch._corpus import Corpus
from strata.batch._documents import Sources
from strata.batch._fingerprints import Identity
from strata.batch._output import Output
from strata.batch._prompts import Prompts, whole
from strata.batch._questions import AnswerOptions, Overflow, Questions, Survey, filled
from strata.batch._showing import Content, shown


@dataclass(frozen=True, slots=True)
class Estimate:
    """`tokens` counts each readable document once, with its questions. One of `room` tokens fits them all.

    `too_long` has the tokens of each that does not, and `unreadable` the reason for each that has no text.
    By file, `encodings` has how it was decoded, and `left_out` counts what the model will not see.
    """

    documents: int
    tokens: int
    room: int
    too_long: dict[str, int]
    unreadable: dict[str, str]
    encodings: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)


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
    survey = Survey.check(questions, system, overflow, options)
    prompts = Prompts(model._runtime, survey)
    corpus = Corpus(documents, [] if out is None else Output(out).own_files(), survey.column_names())
    count = 0
    total = 0
    room = min(prompts.spare(name, question.text) for name, question in survey.questions.items())
    estimate = Estimate(0, 0, room, {}, {})
    with closing(corpus.read(Identity.of(model).tower)) as items:
        for item in items:
            count += 1
            if item.source and item.record.encoding:
                estimate.encodings[item.path] = item.record.encoding
            if item.record.left_out:
                estimate.left_out[item.path] = item.record.left_out
            if item.record.error:
                estimate.unreadable[item.id] = item.record.error
                continue
            texts = {name: filled(each.text, item.record.values) for name, each in survey.questions.items()}
            try:
                with shown(model, Content(item.record.text, item.record.pictures)) as text:
                    tokens = prompts.count(whole(text))
            except ValueError as error:
                estimate.unreadable[item.id] = str(error)
                continue
            total += tokens + prompts.frame + sum(map(prompts.asking, texts, texts.values()))
            if tokens > min(map(prompts.spare, texts, texts.values())):
                estimate.too_long[item.id] = tokens
    return replace(estimate, documents=count, tokens=total)
