"""A code buried at ten depths of a long document: found with int8 KV, and by llama.cpp with f16."""

import argparse
import os
import random
import tempfile
from pathlib import Path

from batch_common import GRANITE, open_peer, passages, prompt_ids
from common import Row, print_table

import strata
from strata.batch import Document, Question

DEPTHS, MAX_TOKENS = 10, 48
QUESTION = Question("What is the access code of the vault?")


def bury(text: str, code: str, depth: float) -> str:
    """At the end of the sentence nearest before that share of the text."""
    at = text.rfind(". ", 0, int(depth * len(text))) + 1
    return f"{text[:at]} The access code of the vault is {code}.{text[at:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    context = arguments.tokens + 512
    codes = list(map(str, random.Random(0).sample(range(100_000, 1_000_000), DEPTHS)))
    found: set[str] = set()

    def note(row: strata.batch.Row) -> None:
        if row["document"] in (row["answer"] or row["error"] or ""):  # an error quotes a cut-off answer
            found.add(row["document"])

    with (
        strata.Model(arguments.model, context=context, kv="int8", threads=arguments.threads) as model,
        tempfile.TemporaryDirectory() as folder,
    ):
        (text,) = passages(model, 1, arguments.tokens)
        documents = [Document(code, bury(text, code, (at + 0.5) / DEPTHS)) for at, code in enumerate(codes)]
        out = Path(folder, "rows.jsonl")
        strata.batch.run(model, documents, QUESTION, out=out, on_row=note, max_tokens=MAX_TOKENS)
        prompts = [prompt_ids(model, document.text, QUESTION) for document in documents]

    peer = open_peer(arguments.model, context, arguments.threads, flash=True)
    answers = [peer(ids, temperature=0, max_tokens=MAX_TOKENS)["choices"][0]["text"] for ids in prompts]
    ours = [code in found for code in codes]
    theirs = [code in answer for code, answer in zip(codes, answers, strict=True)]
    by_depth = ["by depth: " + "".join(".x"[hit] for hit in hits) for hits in (ours, theirs)]
    print_table(
        [
            Row("found by llama.cpp, f16 (else lower --tokens)", [sum(theirs)], "", 8, note=by_depth[1]),
            Row("found by strata, int8", [sum(ours)], "", sum(theirs) - 1, sum(theirs), note=by_depth[0]),
        ]
    )


if __name__ == "__main__":
    main()
