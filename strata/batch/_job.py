"""`run`: a job from start to end."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Unpack

from strata._model import Model
from strata._support.arguments import check_number
from strata._support.atomic import draft_path
from strata.batch._cluster import Cluster
from strata.batch._corpus import Corpus
from strata.batch._csv import check_replaceable, write_csv
from strata.batch._dispatch import Dispatcher
from strata.batch._documents import Sources
from strata.batch._fingerprints import of_unreadable
from strata.batch._journal import Journal, open_journal
from strata.batch._progress import Tally
from strata.batch._questions import AnswerOptions, Overflow, Questions, Survey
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
    system: str | None = None,
    overflow: Overflow = "error",
    on_row: Callable[[Row], object] | None = None,
    progress: bool = False,
    concurrency: int = CONCURRENCY,
    **options: Unpack[AnswerOptions],
) -> Summary:
    """Put every question to every document, and write a row for each. Run it again to resume.

    Args:
        documents: a file, a folder, a glob, `Files` or a `Document`, or any iterable of those.
        questions: by name, or in a list. Each is text or a `Question`.
        out: a JSONL file. If it ends in ".csv" it is CSV, with the JSONL file beside it.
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
    corpus = Corpus(documents, own_files(out))
    with ExitStack() as stack:
        journal = stack.enter_context(_output(Path(out).expanduser()))
        workers = stack.enter_context(closing(_open_workers(model, survey, concurrency)))
        tally = stack.enter_context(closing(Tally()))
        if progress:
            tally.show(corpus.count())
        items = corpus.read(on_file=lambda path: journal.drop_failures(of_unreadable(path)))
        Dispatcher(survey, workers, journal, tally, on_row).run(stack.enter_context(closing(items)))
    return tally.summary()


def _journal_path(out: Path) -> Path:
    return out.with_suffix(".jsonl") if out.suffix.lower() == ".csv" else out


def own_files(out: str | os.PathLike[str] | None) -> list[Path]:
    """They may lie among the documents."""
    if out is None:
        return []
    path = Path(out).expanduser()
    files = {path, _journal_path(path)}
    return [*files, *map(draft_path, files)]


@contextmanager
def _output(out: Path) -> Iterator[Journal]:
    def finish() -> None:
        journal.tidy()
        if path != out:
            write_csv(journal.rows(), out)

    path = _journal_path(out)
    if path != out:
        check_replaceable(out)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(path) as journal:
        try:
            yield journal
        except BaseException:
            with suppress(OSError):  # a full disk must not hide what ended the job
                finish()
            raise
        finish()


def _open_workers(model: Model | Cluster, survey: Survey, concurrency: int) -> Workers:
    if isinstance(model, Model):
        return LocalWorkers(model, survey, concurrency)
    try:
        from strata.batch._ray import RayWorkers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: run `pip install 'strata-llm[ray]'`", name=error.name) from error
    return RayWorkers(model, survey, concurrency)
