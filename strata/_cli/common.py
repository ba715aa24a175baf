"""Arguments and output that the commands share."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import strata
from strata._text import EFFORTS

SAMPLING = {
    "max_tokens": int, "temperature": float, "top_k": int, "top_p": float, "min_p": float, "seed": int,
    "presence_penalty": float, "frequency_penalty": float, "repetition_penalty": float,
}  # fmt: skip
_TOKENS_IN = {"": 1, "k": 1 << 10, "m": 1 << 20}


def add_model_arguments(parser: ArgumentParser, *, running: bool = True) -> None:
    parser.add_argument("model", help='a GGUF file, a folder, "org/repo" or "org/repo:Q4_K_M"')
    add = parser.add_argument_group("loading").add_argument
    add(
        "--device",
        default="auto",
        type=lambda text: text.split(",") if "," in text else text,
        help="auto (default), cpu, cuda:0, hip:0, two GPUs as hip:0,hip:1, or a plug-in's name",
    )
    add(
        "--context",
        type=token_count,
        help="the most tokens in a sequence, such as 8192 or 32k (default: the model's own)",
    )
    add("--kv", choices=["int8", "f16"], default="int8")
    add("--vram", help="the most to take of each GPU, such as 16GiB; --vram=-2GiB leaves that much free")
    add("--ram", help="the same for the host's memory")
    add("--threads", type=int)
    add_sidecar_arguments(add)
    if running:
        add("--repeatable", action="store_true", help="the same bits on every run, at some cost in speed")
        add("--cache-dir", help="keep read prompts and expert scores here for later runs")


def token_count(text: str) -> int:
    """A k is 1,024, as in the sizes of contexts everywhere."""
    found = re.fullmatch(r"(-?\d{1,12})([km]?)", text.lower())
    if not found:
        raise ArgumentTypeError(f"should be a number of tokens such as 8192 or 32k, not {text!r}")
    return int(found[1]) * _TOKENS_IN[found[2]]


def add_mtp_argument(add: Callable[..., object]) -> None:
    add(
        "--mtp",
        default="auto",
        type=lambda text: None if text == "none" else text,
        help="the MTP head: a path, a hub name, none, or auto (default) for one inside or beside the model",
    )


def add_sidecar_arguments(add: Callable[..., object]) -> None:
    add_mtp_argument(add)
    add(
        "--vision",
        default="auto",
        type=lambda text: None if text == "none" else text,
        help="the vision tower: a path, a hub name, none, or auto (default) for one beside the model",
    )


def add_sampling_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling (defaults come from the model file)").add_argument
    for name, kind in SAMPLING.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    add("--think", action=BooleanOptionalAction, help="whether the model reasons before it answers")
    add("--reasoning-effort", dest="think", choices=EFFORTS, help="how much it reasons")
    parser.add_argument("--system", metavar="TEXT", help="a system message")


def sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {
        name: value
        for name in (*SAMPLING, "stop", "think")
        if (value := getattr(arguments, name)) is not None
    }


@contextmanager
def progress_bars() -> Iterator[Callable[[strata.Progress], None]]:
    """A callback that shows one bar for each stage, on standard error."""
    bars: dict[str, Any] = {}

    def show(progress: strata.Progress) -> None:
        if progress.stage not in bars:
            from tqdm import tqdm

            for bar in bars.values():
                bar.close()
            pace = 0.1 if sys.stderr.isatty() else 10  # seconds; in a log, every update stays
            bars[progress.stage] = tqdm(
                desc=progress.stage, total=progress.total, unit="B", unit_scale=True, mininterval=pace
            )
        bars[progress.stage].total = progress.total
        bars[progress.stage].update(progress.done - bars[progress.stage].n)

    try:
        yield show
    finally:
        for bar in bars.values():
            bar.close()


def model_options(arguments: Namespace) -> dict[str, Any]:
    names = ("device", "context", "kv", "vram", "ram", "threads", "repeatable", "mtp", "vision", "cache_dir")
    return {name: getattr(arguments, name) for name in names if name in arguments}


def open_model(arguments: Namespace) -> strata.Model:
    with progress_bars() as progress:
        return strata.Model(arguments.model, progress=progress, **model_options(arguments))


def print_stream(stream: strata.Stream) -> None:
    """The answer goes to standard output, and reasoning to standard error."""
    thinking = False
    with stream:
        for event in stream:
            if isinstance(event, strata.Progress):
                continue
            if isinstance(event, strata.Reasoning):
                print(event.text, end="", file=sys.stderr, flush=True)
            elif thinking:
                print("\n", file=sys.stderr)
            if isinstance(event, strata.Text):
                print(event.text, end="", flush=True)
            thinking = isinstance(event, strata.Reasoning)
    print(flush=True)


def read_input(read: Callable[[], str]) -> str:
    try:
        return read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"standard input is not in {error.encoding}: name its encoding in the environment variable "
            "PYTHONIOENCODING, such as cp1252 or utf-16"
        ) from None
