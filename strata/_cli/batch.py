"""Put the same questions to many documents. Run it again to resume."""

import itertools
import json
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from strata import batch
from strata._cli import common
from strata._model import Model
from strata.batch._corpus import Corpus, headed
from strata.batch._formats.text import FormatError, open_text
from strata.batch._job import CONCURRENCY

SOME_FAILED = 3  # 1 is an error that ended the job, and 2 a wrong command line
_FILES = ("text_column", "id_column", "encoding", "timeout", "memory")


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add = parser.add_argument
    add(
        "documents",
        nargs="+",
        help="files, folders and globs: text, HTML, mail, PDF, Office files and tables",
    )
    for positional in parser._get_positional_actions():
        positional.required = False  # --show needs neither the model nor the documents
    add("--show", nargs="+", metavar="FILE", help="print the text that a model would get; needs no model")
    add("-q", "--question", action="append", default=[], metavar="[NAME=]TEXT", help="may be repeated")
    add("--questions", metavar="FILE", help='JSON: {NAME: TEXT or {"text", "schema" or "choices", "quote"}}')
    add("-o", "--out", metavar="FILE", help="a .jsonl, .csv, .xlsx or .parquet file")
    add(
        "--layout",
        choices=["wide", "long"],
        help="a line for each document, or for each answer (CSV's default)",
    )
    add("--overflow", choices=["error", "split"], default="error", help="for documents beyond the context")
    add(
        "--dry-run",
        action="store_true",
        help="count tokens; list encodings, and what is left out or too long",
    )
    add("--concurrency", type=int, default=CONCURRENCY, metavar="N", help="documents at once, for each Model")
    add("--quiet", action="store_true", help="no progress bar")
    add = parser.add_argument_group("reading files").add_argument
    add("--text-column", action="append", metavar="NAME", help="in tables; may be repeated (default: text)")
    add("--id-column", metavar="NAME", help="default: id, or else the path and a number")
    add("--encoding", metavar="NAME", help="for files without a BOM (default: by their bytes)")
    add("--extract-timeout", dest="timeout", type=float, metavar="SECONDS", help="default: 120")
    add("--extract-memory", dest="memory", metavar="SIZE", help="default: 2GiB")
    add = parser.add_argument_group("on a Ray cluster").add_argument
    add("--ray", metavar="ADDRESS", help="of a running cluster, or auto")
    add("--workers", type=int, metavar="N", help="default: one for each node")
    add("--worker-gpus", type=float, metavar="N", help="the GPUs that each worker reserves")
    common.add_sampling_arguments(parser)
    parser.epilog = (
        "Here the temperature is 0 and --max-tokens 4096 by default. "
        f"The exit status is {SOME_FAILED} if the job ran to its end and some rows failed."
    )


def main(arguments: Namespace) -> int:
    settings = {name: value for name in _FILES if (value := getattr(arguments, name)) is not None}
    if arguments.show:
        return _show(batch.Files(*arguments.show, **settings))
    if not arguments.documents:
        raise ValueError("name a model, and then the documents")
    if not arguments.out and not arguments.dry_run:
        raise ValueError("name the file for the rows with --out")
    if not arguments.ray and (arguments.workers or arguments.worker_gpus):
        raise ValueError("--workers and --worker-gpus need --ray")
    job = {
        "documents": batch.Files(*arguments.documents, **settings),
        "questions": _questions(arguments),
        **{name: getattr(arguments, name) for name in ("out", "system", "overflow")},
        **common.sampling_options(arguments),
    }
    if arguments.dry_run:
        with common.open_model(arguments) as model:
            return _report(batch.dry_run(model, **job), arguments.overflow)

    job |= {"progress": not arguments.quiet, "concurrency": arguments.concurrency, "layout": arguments.layout}
    if arguments.ray:
        summary = _run_on_ray(arguments, job)
    else:
        with common.open_model(arguments) as model:
            summary = _run(model, job)
    print(summary)
    if summary.failed:
        print(f'strata: see "error" in {arguments.out}; a rerun tries those rows again', file=sys.stderr)
    return SOME_FAILED if summary.failed else 0


def _run_on_ray(arguments: Namespace, job: dict[str, Any]) -> batch.Summary:
    cluster = batch.Cluster(
        arguments.model,
        address=arguments.ray,
        workers=arguments.workers,
        actor_options={"num_gpus": arguments.worker_gpus},
        **common.model_options(arguments),
    )
    return _run(cluster, job)


def _run(model: Model | batch.Cluster, job: dict[str, Any]) -> batch.Summary:
    try:
        return batch.run(model, **job)
    except ModuleNotFoundError as error:
        raise ValueError(error) from None


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _show(files: batch.Files) -> int:
    """One document is printed as it is, and each of several under its id."""
    status = 0
    with closing(Corpus(files).read()) as items:
        first = list(itertools.islice(items, 2))
        for item in itertools.chain(first, items):
            if item.record.error:
                print(f"strata: {item.id}: {item.record.error}", file=sys.stderr)
                status = SOME_FAILED
            else:
                _print(item.record.text if len(first) == 1 else headed(item) + "\n")
    return status


def _report(estimate: batch.Estimate, overflow: str) -> int:
    fate = "will be split" if overflow == "split" else "will not fit"
    lines = [f"{path}: read as {encoding}" for path, encoding in estimate.encodings.items()]
    for path, kinds in estimate.left_out.items():
        lines.append(
            f"{path}: left out: " + ", ".join(f"{kind} ({count:,})" for kind, count in kinds.items())
        )
    lines += [f"{id}: {fate}: {tokens:,} tokens" for id, tokens in estimate.too_long.items()]
    lines += [f"{id}: {reason}" for id, reason in estimate.unreadable.items()]
    for line in lines:
        _print(line)
    print(
        f"{estimate.documents:,} documents, {estimate.tokens:,} tokens with the questions; "
        f"{len(estimate.too_long):,} over the limit of {estimate.room:,}, "
        f"{len(estimate.unreadable):,} unreadable"
    )
    return SOME_FAILED if estimate.unreadable or (estimate.too_long and overflow == "error") else 0


def _questions(arguments: Namespace) -> dict[str, batch.Question]:
    named = list(_read_questions(Path(arguments.questions)).items()) if arguments.questions else []
    for text in arguments.question:
        found = re.fullmatch(r"([\w-]+)=(.+)", text, re.DOTALL)
        named.append((found[1], batch.Question(found[2])) if found else (text, batch.Question(text)))
    if not named:
        raise ValueError("ask something, with --question or --questions")
    return _unique(named)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the name {twice[0]!r} is used twice")
    return dict(pairs)


def _read_questions(path: Path) -> dict[str, batch.Question]:
    try:
        with open_text(path, None) as file:
            listed = json.load(file, object_pairs_hook=_unique)
        if not isinstance(listed, dict):
            raise ValueError('it should be a JSON object, such as {"topic": "What is it about?"}')
        return {name: _question(name, fields) for name, fields in listed.items()}
    except (FormatError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _question(name: str, fields: Any) -> batch.Question:
    if isinstance(fields, str):
        return batch.Question(fields)
    if not isinstance(fields, dict) or not {"text"} <= fields.keys() <= {
        "text",
        "schema",
        "choices",
        "quote",
    }:
        raise ValueError(
            f'{name!r} should be text, or an object with "text" and any of schema, choices and quote'
        )
    return batch.Question(**fields)
