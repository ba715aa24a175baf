"""Whether a schema, a choice or a split makes a right answer wrong, on generated contracts.

The prompts were tuned on the contracts numbered below 1000. The figures in the docs come from the others.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from batch_common import GRANITE
from batch_contracts import QUESTIONS, Contract, contract
from common import Row, print_table

import strata
from strata.batch import Document, Question

HELD_OUT = 1000
FILLER = 8  # sentences in each of a contract's three sections
MAX_TOKENS = 64

Answers = dict[tuple[str, str], Any]


def ask(
    model: strata.Model, contracts: Mapping[str, Contract], questions: Mapping[str, Question], **options: Any
) -> list[strata.batch.Row]:
    rows: list[strata.batch.Row] = []
    documents = [Document(id, each.text) for id, each in contracts.items()]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "rows.jsonl")
        strata.batch.run(
            model, documents, questions, out=out, on_row=rows.append, max_tokens=MAX_TOKENS, **options
        )
    return rows


def variants() -> dict[str, Question]:
    """Each question as it is, in free text, and with its choices in another order and in capitals."""
    questions = dict(QUESTIONS)
    for name, question in QUESTIONS.items():
        questions[f"{name} plain"] = Question(question.text)
        if question.choices:
            shuffled = random.Random(0).sample(question.choices[1:], len(question.choices) - 1)
            questions[f"{name} shuffled"] = replace(question, choices=[*shuffled, question.choices[0]])
            questions[f"{name} recased"] = replace(question, choices=list(map(str.upper, question.choices)))
    return questions


def answers_of(rows: list[strata.batch.Row]) -> Answers:
    """The error of a free answer that was cut off quotes it, and it still counts."""
    return {
        (row["document"], row["question"]): (row["error"] or "").partition(": ")[2].strip("'\"")
        or row["answer"]
        for row in rows
    }


def score(
    contracts: Mapping[str, Contract], answers: Answers, names: list[str], *, plain: bool = False
) -> float:
    suffix = " plain" if plain else ""
    right = 0
    for id, each in contracts.items():
        for name in names:
            answer = answers[id, name + suffix]
            if each.is_right(name, answer, plain=plain):
                right += 1
            else:
                print(f"contract {id}, {name}{suffix}: {answer!r:.80} for {each.answers[name]!r}", flush=True)
    return 100 * right / (len(contracts) * len(names))


def difference(name: str, ours: float, base: float, must: float, aim: float | None, count: int) -> Row:
    return Row(
        name, [ours - base], "", must, aim, note=f"{ours:.0f}% against {base:.0f}%, of {count} answers"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--contracts", type=int, default=12)
    parser.add_argument("--first", type=int, default=HELD_OUT, help="the first contract's number")
    parser.add_argument("--context", type=int, default=512, help="of the run that splits")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    numbers = range(arguments.first, arguments.first + arguments.contracts)
    contracts = {str(number): contract(number, FILLER) for number in numbers}
    choices = [name for name, question in QUESTIONS.items() if question.choices]
    schemas = [name for name in QUESTIONS if name not in choices]

    with strata.Model(arguments.model, context=2048, threads=arguments.threads) as model:
        whole = answers_of(ask(model, contracts, variants()))
    table = []
    for label, names in (("schemas", schemas), ("choices", choices)):
        typed = score(contracts, whole, names)
        plain = score(contracts, whole, names, plain=True)
        count = len(contracts) * len(names)
        table.append(difference(f"{label} against free text, in points", typed, plain, -3, None, count))
    for change in ("shuffled", "recased"):
        pairs = [(whole[id, name], whole[id, f"{name} {change}"]) for id in contracts for name in choices]
        changed = 100 * sum(a.casefold() != b.casefold() for a, b in pairs) / len(pairs)
        table.append(
            Row(f"answers that change when the choices are {change}", [changed], "%", 10, at_most=True)
        )

    with strata.Model(arguments.model, context=arguments.context, threads=arguments.threads) as model:
        rows = ask(model, contracts, QUESTIONS, overflow="split")
    split = [row for row in rows if row["parts"]]
    # A question that leaves room for the whole contract is not split, and would only flatter the figure.
    names = sorted({row["question"] for row in split})
    in_parts = score(contracts, answers_of(rows), names)
    unsplit = score(contracts, whole, names)
    parts = sum(len(row["parts"] or ()) for row in split) / len(split)
    label = f"split in {parts:.1f} parts against whole, in points"
    print_table([*table, difference(label, in_parts, unsplit, -10, -3, len(split))])


if __name__ == "__main__":
    main()
