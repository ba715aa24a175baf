"""Measure how fast a model reads prompts and generates without drafts, as a block to paste into a report."""

import json
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import strata
from strata._cli import common
from strata._cli.machine_report import describe_host, describe_strata

LONG_PROMPTS = (5_600, 22_000, 88_000, 168_000, 239_000)  # from a short document to nearly a full context
LONG_REPLY = 256  # enough tokens for a steady rate


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "--prompt", type=int, nargs="*", default=[512], metavar="N", help="prompt lengths (default: 512)"
    )
    parser.add_argument(
        "--decode", type=int, nargs="*", default=[64], metavar="N", help="reply lengths (default: 64)"
    )
    parser.add_argument(
        "--long",
        type=int,
        nargs="*",
        metavar="N",
        help=f"instead, read cold prompts and write {LONG_REPLY} tokens after each "
        f"(default: those of {', '.join(map(str, LONG_PROMPTS))} that fit)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw --long's rates, as .svg or .png")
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
    prompt = random_prompt(model, length)
    started = time.perf_counter()
    usage = model.generate(prompt, max_tokens=1, temperature=0, decoder=None).usage
    return (length - usage.cached_tokens) / (time.perf_counter() - started)


def decode_rate(model: strata.Model, length: int) -> float:
    return model.generate(random_prompt(model, 1), **endless(model, length + 1)).timings.decode_rate


def short_rates(model: strata.Model, arguments: Namespace) -> Iterator[tuple[str, float]]:
    for stage, measure, lengths in (
        ("prefill", prefill_rate, arguments.prompt),
        ("decode", decode_rate, arguments.decode),
    ):
        for length in lengths:
            runs = [measure(model, length) for _ in range(arguments.repeats)]
            yield f"{stage} {length}", statistics.median(runs)


def long_rates(model: strata.Model, arguments: Namespace) -> Iterator[tuple[str, float]]:
    room = model.context - LONG_REPLY - 1
    lengths = arguments.long or [length for length in LONG_PROMPTS if length <= room] or LONG_PROMPTS[:1]
    if max(lengths) > room:
        raise ValueError(
            f"a context of {model.context:,} tokens cannot hold {max(lengths):,} and a reply of {LONG_REPLY}"
        )
    for length in lengths:
        options = endless(model, LONG_REPLY + 1)
        runs = [
            model.generate(random_prompt(model, length), **options).timings for _ in range(arguments.repeats)
        ]
        yield f"prefill {length}", statistics.median(run.prompt_rate for run in runs)
        yield f"decode at {length}", statistics.median(run.decode_rate for run in runs)


def heading(model: strata.Model, arguments: Namespace) -> Iterator[str]:
    """It names no folder, since it is meant to be published."""
    yield "```text"
    yield describe_strata()
    yield from describe_host()
    yield ""
    yield f"{Path(arguments.model).name}, {arguments.kv} KV{', repeatable' * arguments.repeatable}"
    yield str(replace(model.plan, ops={}))
    yield ""
    yield f"Random tokens, no drafts, the median of {arguments.repeats}:"


def ending(stats: strata.Stats) -> Iterator[str]:
    if stats.missed_routes:
        yield ""
        yield f"{stats.hit_rate:.0%} of the routes found their expert on the GPU."
        yield (
            f"The CPU computed misses for {stats.cpu_expert_seconds:.1f} s. Prompts took "
            f"{stats.prompt_seconds:.1f} s, of which {stats.link_seconds:.1f} s went on waiting for the link."
        )
    yield "```"


def blank_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install 'strata-llm[plot]'") from None
    return Figure(figsize=(9, 3.2), layout="constrained")


def empty_plot(arguments: Namespace) -> Any:
    """Made before the measuring, which may take an hour."""
    if arguments.long is None or arguments.plot.suffix not in (".svg", ".png"):
        raise ValueError("--plot needs --long, and a file that ends in .svg or .png")
    figure = blank_figure()
    arguments.plot.touch()
    return figure


def draw(figure: Any, title: str, rates: dict[str, float]) -> None:
    figure.suptitle(title)
    for stage, axes in zip(("prefill", "decode"), figure.subplots(1, 2), strict=True):
        points = sorted(
            (int(name.split()[-1]), rate) for name, rate in rates.items() if name.startswith(stage)
        )
        axes.plot(*zip(*points, strict=True), marker="o")
        axes.update_datalim([(0, 0)])  # so that the margin above the best rate is a share of the whole axis
        axes.autoscale_view()
        axes.set(title=stage, xlabel="tokens in the prompt", ylabel="tokens/s", xlim=0, ylim=0)


def main(arguments: Namespace) -> None:
    if min(*arguments.prompt, *arguments.decode, *arguments.long or (), arguments.repeats, 1) < 1:
        raise ValueError("lengths and repeats must be at least 1")
    figure = empty_plot(arguments) if arguments.plot else None
    measure = short_rates if arguments.long is None else long_rates
    rates: dict[str, float] = {}

    def show(*lines: str) -> None:
        if not arguments.json:
            print(*lines, sep="\n", flush=True)

    with common.open_model(arguments) as model:
        prefill_rate(model, min(128, model.context - 1))  # brings the weights into memory
        for name, rate in measure(model, arguments):
            if not rates:  # now, so that a refusal comes alone
                show(*heading(model, arguments))
            rates[name] = rate
            show(f"{name:<16}{rate:10.1f} tokens/s")
        if rates:
            show(*ending(model.stats))
    if arguments.json:
        print(json.dumps(rates))
    if figure:
        draw(figure, model.name, rates)
        figure.savefig(arguments.plot)
