"""Whether a schema, a choice or a split makes a right answer wrong, on generated documents.

Tune prompts only on the documents numbered below `HELD_OUT`. The figures in the docs come from the others.
"""

import argparse
import json
import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from batch_common import GRANITE
from batch_samples import KINDS, Sample
from common import Row, print_table

import strata
from strata.batch import Document, Question

HELD_OUT = 5000
MAX_TOKENS = 64
WHOLE_CONTEXT = 2048
SPLIT_CONTEXT = 512

Rows = dict[tuple[str, str], strata.batch.Row]


def ask(
    model: strata.Model, samples: Mapping[str, Sample], questions: Mapping[str, Question], out: Path
) -> Rows:
    documents = [Document(id, each.text) for id, each in samples.items()]
    summary = strata.batch.run(model, documents, questions, out=out, max_tokens=MAX_TOKENS, overflow="split")
    print(f"{out.stem}: {summary}", flush=True)
    rows = map(json.loads, out.read_bytes().splitlines())
    return {(row["document"], row["question"]): row for row in rows if not row["stale"]}


def with_plain(questions: Mapping[str, Question]) -> dict[str, Question]:
    return {**questions, **{f"{name} plain": Question(each.text) for name, each in questions.items()}}


def respelled(questions: Mapping[str, Question]) -> dict[str, Question]:
    """Those with choices, in another order and in capitals."""
    found = {}
    for name, question in questions.items():
        if question.choices:
            shuffled = random.Random(0).sample(question.choices[1:], len(question.choices) - 1)
            found[f"{name} shuffled"] = replace(question, choices=[*shuffled, question.choices[0]])
            found[f"{name} recased"] = replace(question, choices=list(map(str.upper, question.choices)))
    return found


def is_right(sample: Sample, row: strata.batch.Row) -> bool:
    name, _, variant = row["question"].partition(" ")
    fact = sample.facts[name]
    answer: Any = row["answer"]
    if row["error"]:  # it quotes an answer that was cut off, and in free text that still counts
        answer = row["error"].partition(": ")[2].strip("'\"")
    right = fact.is_given_by(answer, plain=variant == "plain")
    if not right:
        how = " in parts" if row["parts"] else ""
        print(f"  {row['document']}, {row['question']}{how}: {answer!r:.100} for {fact.answer!r}")
    return right


class Scores:
    """For each comparison, whether each answer was right, and whether the one that it is held against was."""

    def __init__(self) -> None:
        self._pairs: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
        self._changed: dict[str, list[bool]] = defaultdict(list)
        self._parts: list[int] = []

    def add(self, sample: Sample, place: tuple[str, str], whole: Rows, changed: Rows, split: Rows) -> None:
        id, name = place
        row = whole[place]
        right = is_right(sample, row)
        form = "choices" if row["probabilities"] else "schemas"
        self._pairs[form].append((right, is_right(sample, whole[id, f"{name} plain"])))
        for change in ("shuffled", "recased"):
            if other := changed.get((id, f"{name} {change}")):
                self._changed[change].append(row["answer"].casefold() != other["answer"].casefold())
        # A question that leaves room for the whole document is not split, and would only flatter the figure.
        if place in split and (parts := split[place]["parts"]):
            self._pairs["split"].append((is_right(sample, split[place]), right))
            self._parts.append(len(parts))

    def table(self) -> list[Row]:
        forms = [form for form in ("schemas", "choices") if form in self._pairs]
        rows = [self._gain(form, f"{form} against free text", -3) for form in forms]
        for change, changed in self._changed.items():
            name = f"answers that change when the choices are {change}"
            note = f"{sum(changed)} of {len(changed)}"
            rows.append(Row(name, [100 * sum(changed) / len(changed)], "%", 10, at_most=True, note=note))
        if self._parts:
            name = f"split in {min(self._parts)} to {max(self._parts)} parts against whole"
            rows.append(self._gain("split", name, -10, -3))
        return rows

    def _gain(self, comparison: str, name: str, must: float, aim: float | None = None) -> Row:
        pairs = self._pairs[comparison]
        ours, base = map(sum, zip(*pairs, strict=True))
        note = f"{ours} against {base} right, of {len(pairs)}"
        return Row(f"{name}, in points", [100 * (ours - base) / len(pairs)], "", must, aim, note=note)


def measure(arguments: argparse.Namespace, folder: Path) -> Scores:
    scores = Scores()
    with (
        strata.Model(arguments.model, context=WHOLE_CONTEXT, threads=arguments.threads) as roomy,
        strata.Model(arguments.model, context=SPLIT_CONTEXT, threads=arguments.threads) as narrow,
    ):
        for label in arguments.kinds:
            kind = KINDS[label]
            if arguments.choices:
                kind = replace(kind, questions={name: q for name, q in kind.questions.items() if q.choices})
            numbers = range(arguments.first, arguments.first + arguments.documents)
            samples = {f"{label} {number}": kind.sample(number) for number in numbers}
            whole = ask(roomy, samples, with_plain(kind.questions), folder / f"{label}-whole.jsonl")
            some = dict(list(samples.items())[: arguments.few])
            changed = ask(roomy, some, respelled(kind.questions), folder / f"{label}-respelled.jsonl")
            split = ask(narrow, some, kind.questions, folder / f"{label}-split.jsonl")
            for id, sample in samples.items():
                for name in kind.questions:
                    scores.add(sample, (id, name), whole, changed, split)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--choices", action="store_true", help="ask only the questions with choices")
    parser.add_argument("--documents", type=int, default=8, help="of each kind")
    parser.add_argument("--few", type=int, default=4, help="how many of those are also split, and respelled")
    parser.add_argument("--first", type=int, default=HELD_OUT, help="the first document's number")
    parser.add_argument("--keep", type=Path, help="a folder for the rows, from which a later run resumes")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_table(measure(arguments, arguments.keep or Path(scratch)).table())


if __name__ == "__main__":
    main()
