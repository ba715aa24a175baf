"""Measure how fast a model reads prompts and generates without drafts, in tokens per second."""

import json
import statistics
import time
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

import strata
from strata._cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "--prompt", type=int, nargs="*", default=[512], metavar="N", help="prompt lengths (default: 512)"
    )
    parser.add_argument(
        "--decode", type=int, nargs="*", default=[64], metavar="N", help="reply lengths (default: 64)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs (default: 3)")
    parser.add_argument("--json", action="store_true")


def random_prompt(model: strata.Model, length: int) -> list[int]:
    """Fresh each time, so that no prefix is reused."""
    ids: list[int] = np.random.default_rng().integers(model._runtime.tokenizer.size, size=length).tolist()
    return ids


def endless(model: strata.Model, length: int) -> dict[str, Any]:
    """Options for exactly `length` tokens, none repeated: text that loops would flatter the caches."""
    banned = dict.fromkeys(model.end_tokens, float("-inf"))
    return {
        "max_tokens": length,
        "temperature": 0,
        "presence_penalty": 1e4,
        "logit_bias": banned,
        "decoder": None,
    }


def prefill_rate(model: strata.Model, length: int) -> float:
    prompt, started = random_prompt(model, length), time.perf_counter()
    usage = model.generate(prompt, max_tokens=1, temperature=0, decoder=None).usage
    return (length - usage.cached_tokens) / (time.perf_counter() - started)


def decode_rate(model: strata.Model, length: int) -> float:
    return model.generate(random_prompt(model, 1), **endless(model, length + 1)).timings.decode_rate


def main(arguments: Namespace) -> None:
    if min(*arguments.prompt, *arguments.decode, arguments.repeats, 1) < 1:
        raise ValueError("lengths and repeats must be at least 1")
    rates = {}
    with common.open_model(arguments) as model:
        prefill_rate(model, min(128, model.context - 1))  # brings the weights into memory
        for stage, measure, lengths in (
            ("prefill", prefill_rate, arguments.prompt),
            ("decode", decode_rate, arguments.decode),
        ):
            for length in lengths:
                name = f"{stage} {length}"
                rates[name] = statistics.median(measure(model, length) for _ in range(arguments.repeats))
                if not arguments.json:
                    print(f"{name:<16}{rates[name]:10.1f} tokens/s", flush=True)
    if arguments.json:
        print(json.dumps(rates))
