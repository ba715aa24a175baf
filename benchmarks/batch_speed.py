"""Twenty documents of 2,000 tokens and five questions: a job, against a loop on llama-cpp-python.

The two take turns, two documents at a time. With --record, the rounds can be run one by one.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from batch_common import GRANITE, open_peer, passages, prompt_ids
from common import Row, print_table, timed

import strata
from strata.batch import Document, Question

ROUNDS, EACH, TOKENS, CONTEXT, MAX_TOKENS = 10, 2, 2000, 4096, 128


def record_of(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def string(length: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": length}


QUESTIONS = {
    "summary": Question("Summarize the document in one short sentence."),
    "title": Question(
        "Give it a title, and name its audience.", schema=record_of(title=string(60), audience=string(60))
    ),
    "terms": Question(
        "List its three most important terms.",
        schema=record_of(terms={"type": "array", "items": string(30), "minItems": 3, "maxItems": 3}),
    ),
    "rule": Question(
        "State one rule that it lays down, and say whether it has an exception.",
        schema=record_of(rule=string(160), has_exception={"type": "boolean"}),
    ),
    "level": Question("How hard is it to read?", choices=["easy", "medium", "hard"]),
}


def ours(model: strata.Model, texts: list[str]) -> dict[str, float]:
    documents = [Document(str(number), text) for number, text in enumerate(texts)]
    before = model.stats
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "rows.jsonl")
        summary = strata.batch.run(model, documents, QUESTIONS, out=out, max_tokens=MAX_TOKENS)
    after = model.stats
    read = after.prompt_tokens - before.prompt_tokens - (after.cached_tokens - before.cached_tokens)
    once = strata.batch.dry_run(model, documents, QUESTIONS).tokens
    written, failed = summary.completion_tokens, summary.failed
    return {"seconds": summary.seconds, "read": read, "once": once, "written": written, "failed": failed}


def theirs(peer: Any, model: strata.Model, texts: list[str]) -> dict[str, float]:
    """Prompts and grammars are made before the clock starts, and a choice needs no probabilities."""
    from llama_cpp import LlamaGrammar

    def grammar(question: Question) -> Any:
        if question.choices:
            return LlamaGrammar.from_string("root ::= " + " | ".join(map(json.dumps, question.choices)))
        return question.schema and LlamaGrammar.from_json_schema(json.dumps(question.schema))

    calls = [(prompt_ids(model, text, each), grammar(each)) for text in texts for each in QUESTIONS.values()]
    steps: list[tuple[int, float]] = []
    evaluate = peer.eval
    peer.eval = lambda tokens: steps.append((len(tokens), timed(partial(evaluate, tokens))))
    started = time.perf_counter()
    replies = [peer(ids, grammar=rules, temperature=0, max_tokens=MAX_TOKENS) for ids, rules in calls]
    seconds = time.perf_counter() - started
    del peer.eval
    return {
        "seconds": seconds,
        "read": sum(count for count, _ in steps if count > 1),
        "in_model": sum(spent for _, spent in steps),
        "written": sum(reply["usage"]["completion_tokens"] for reply in replies),
        "failed": sum(reply["choices"][0]["finish_reason"] != "stop" for reply in replies),
    }


def report(rounds: list[dict[str, Any]]) -> Iterator[Row]:
    us, them = (
        {key: sum(each[side][key] for each in rounds) for key in rounds[0][side]}
        for side in ("ours", "theirs")
    )
    note = f"{us['read']:,} against {us['once']:,}; the peer read {them['read']:,}"
    yield Row("tokens read, over reading each once", [us["read"] / us["once"]], "x", 1, 1, True, note)
    note = "; ".join(
        f"{side['seconds']:.1f} s, {side['written']:,} written, {side['failed']} cut off"
        for side in (us, them)
    )
    name = f"{EACH * len(rounds)} documents, against llama-cpp-python"
    yield Row(name, [them["seconds"] / us["seconds"]], "x", 1.5, 2.5, note=note)
    note = f"{them['in_model']:.1f} s: without its sampling, grammars and Python"
    yield Row(
        "against the peer's time in the model alone", [them["in_model"] / us["seconds"]], "x", note=note
    )
    yield Row("each round", [each["theirs"]["seconds"] / each["ours"]["seconds"] for each in rounds], "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--flash", action=argparse.BooleanOptionalAction, default=True, help="for the peer")
    parser.add_argument("--record", type=Path, help="a JSON file of the rounds so far: add one to it")
    arguments = parser.parse_args()
    record = arguments.record
    rounds = json.loads(record.read_text()) if record and record.exists() else []
    peer = open_peer(arguments.model, CONTEXT, arguments.threads, arguments.flash)
    with strata.Model(arguments.model, device="cpu", context=CONTEXT, threads=arguments.threads) as model:
        texts = passages(model, ROUNDS * EACH, TOKENS)
        warming = model.tokenize(texts[-1])[:128]  # brings the weights into memory
        model.generate(warming, max_tokens=1)
        peer(warming, max_tokens=1)
        for number in range(len(rounds), ROUNDS)[: 1 if record else None]:
            some = texts[number * EACH :][:EACH]
            sides = [("ours", partial(ours, model, some)), ("theirs", partial(theirs, peer, model, some))]
            rounds.append({name: run() for name, run in (sides[::-1] if number % 2 else sides)})
    if record:
        record.write_text(json.dumps(rounds))
    print_table(report(rounds))


if __name__ == "__main__":
    main()
