"""`run`: a job from start to end."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Unpack

from strata._model import Model
from strata._support.arguments import check_number
from strata.batch._cluster import Cluster
from strata.batch._corpus import Corpus
from strata.batch._dispatch import Dispatcher
from strata.batch._documents import Sources
from strata.batch._ledger import open_ledger
from strata.batch._output import Output
from strata.batch._progress import Tally
from strata.batch._questions import AnswerOptions, Overflow, Questions, Survey
from strata.batch._results import Layout
from strata.batch._rows import Row, Summary
from strata.batch._workers import LocalWorkers, Workers

CONCURRENCY = 2  # one document is read while another's questions are answered
_MOST_CONCURRENCY = 64  # each document in hand holds a thread and its state


def run(
    model: Model | Cluster,
    documents: Sources,
    questions: Questions,
    *,
    out: str | os.PathLike[str],
    layout: Layout | None = None,
    system: str | None = None,
    overflow: Overflow = "error",
    on_row: Callable[[Row], object] | None = None,
    progress: bool = False,
    concurrency: int = CONCURRENCY,
    **options: Unpack[AnswerOptions],
) -> Summary:
    """Put every question to every document, and write a row for each. Run it again to resume.

    Args:
        documents: a file, a folder, a glob, `Files`, a table or a `Document`, or any iterable of those.
        questions: by name, or in a list. Each is text or a `Question`.
        out: a JSONL file; or a ".csv", ".xlsx" or ".parquet" file, which is made from a JSONL file beside it.
        layout: of those three: "wide" has a line for each document, and "long" one for each row.
            None: long for CSV, and wide for the others.
        overflow: for a document longer than the context: "error" rows, or "split" it and merge the answers.
        on_row: is called on this thread with each new row, once that is on the disk.
        progress: whether to draw a bar on standard error.
        concurrency: how many documents each Model has in hand at once.
        options: as for `Model.chat`, but `temperature` is 0 and `max_tokens` 4,096 by default.
    """
    if not isinstance(model, Model | Cluster):
        raise TypeError(f"model must be a Model or a Cluster, not {type(model).__name__}")
    if on_row is not None and not callable(on_row):
        raise TypeError(f"on_row must be a function, not {type(on_row).__name__}")
    survey = Survey.check(questions, system, overflow, options)
    concurrency = check_number("concurrency", concurrency, int, 1, _MOST_CONCURRENCY)
    output = Output(out, layout)
    corpus = Corpus(documents, output.own_files(), survey.column_names())
    with ExitStack() as stack:
        journal = stack.enter_context(output.open())
        workers = stack.enter_context(closing(_open_workers(model, survey, concurrency)))
        ledger = stack.enter_context(open_ledger(journal, survey, workers.identity, corpus.folders))
        tally = stack.enter_context(closing(Tally()))
        if progress:
            tally.show(corpus.count())
        items = stack.enter_context(closing(corpus.read(workers.identity.tower)))
        Dispatcher(survey, workers, ledger, tally, on_row).run(items)
    return tally.summary()


def _open_workers(model: Model | Cluster, survey: Survey, concurrency: int) -> Workers:
    if isinstance(model, Model):
        return LocalWorkers(model, survey, concurrency)
    try:
        from strata.batch._ray import RayWorkers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: run `pip install 'strata-llm[ray]'`", name=error.name) from error
    return RayWorkers(model, survey, concurrency)
