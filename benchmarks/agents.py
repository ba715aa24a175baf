"""What an agent pays for: prefix reuse, forks, saved sessions, batching, async, schemas, tools and scores."""

import argparse
import asyncio
import inspect
import statistics
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from common import Row, alternate, compare, compile_c, print_table, timed

import strata
import strata.openai
from strata._binding.engine import Device
from strata._binding.native import DIRECTORY
from strata._cli.bench import endless, random_prompt

Opener = Callable[[], strata.Model]
QUESTION = "List many cities with their populations, as JSON."
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "population": {"type": "integer"}},
    "required": ["name", "population"],
    "additionalProperties": False,
}
CITIES = {"type": "array", "items": CITY, "minItems": 200}  # too many to finish


def source_text(model: strata.Model, tokens: int, start: int = 0) -> str:
    """Real text that every Python has."""
    return model.detokenize(model.tokenize(inspect.getsource(argparse))[start : start + tokens])


def shared(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def turns(open_model: Opener, rounds: int) -> Iterator[Row]:
    """Counts, so one round is enough."""
    seen: list[list[int]] = []
    read: list[int] = []
    least: list[int] = []

    def ask(session: strata.Session, text: str) -> None:
        prompt = model.render([*session.messages, {"role": "user", "content": text}])
        reply = session.chat(text, max_tokens=24, temperature=0, decoder=None)
        assert reply.usage.prompt_tokens == len(prompt)
        known = max((shared(prompt, old) for old in seen), default=0)
        read.append(len(prompt) - reply.usage.cached_tokens)
        least.append(max(1, len(prompt) - known))
        seen.append(prompt + reply.tokens[:-1])  # the last token was picked, and never read

    with open_model() as model:
        session = model.session(system=source_text(model, 4000))
        results = [f"The tool gave:\n{source_text(model, 80, 9000 + 80 * turn)}\n" for turn in range(8)]
        for turn, result in enumerate(results):
            ask(session, result + "What next?")
            if turn == 3:
                session.rewind(2)
                ask(session, results[2] + "Is that right?")
            if turn == 5:
                ask(model.session(system="You write titles."), "A chat about parsing arguments")
    note = f"{sum(read)} against {sum(least)}; after the first turn, {sum(read[1:])} against {sum(least[1:])}"
    yield Row("tokens read, over the least possible", [sum(read) / sum(least)], "x", 1.1, 1.0, True, note)


def long_session(open_model: Opener, rounds: int) -> Iterator[Row]:
    """The history is read once, since that takes far longer than the rest."""

    def fork() -> None:
        forks.append(session.fork())
        model._runtime.scheduler.call(lambda _: None).result()  # the worker's share counts too

    def load() -> float:
        with open_model() as fresh:
            seconds = timed(lambda: fresh.load_session(path).prefill())
            assert fresh.stats.cached_tokens >= 0.99 * fresh.stats.prompt_tokens
        return seconds

    with tempfile.TemporaryDirectory() as folder, open_model() as model:
        model.generate(random_prompt(model, 128), max_tokens=1)  # brings the weights into memory
        session = model.session(system=source_text(model, 8000))
        reading = timed(session.prefill)
        forks: list[strata.Session] = []
        before = model.stats.state_bytes
        yield Row("fork at 8,000 tokens", [1e3 * timed(fork) for _ in range(100)], " ms", 5, 0.5, True)
        forked = model.stats.state_bytes
        forks[0].chat("Hi", max_tokens=1)
        added = model.stats.state_bytes - forked
        note = f"of {before / 1e6:.0f} MB; a fork's first turn adds {added / 1e6:.1f} MB"
        yield Row("state added by 100 forks", [(forked - before) / 1e6], " MB", 0, 0, True, note)

        session.save(path := Path(folder) / "long.strata")
        loads = [load() for _ in range(rounds)]
        note = f"{statistics.median(loads):.3f} s against {reading:.1f} s, {path.stat().st_size / 1e6:.0f} MB"
        yield Row("load 8,000 tokens, against reading", [reading / s for s in loads], "x", 30, 200, note=note)


def streams(open_model: Opener, rounds: int) -> Iterator[Row]:
    length = 64

    def total_rate(count: int) -> float:
        # Each stream is forced through random tokens of its own: streams that agree would share experts.
        calls = []
        for _ in range(count):
            options = endless(model, length)
            options["logit_bias"] = (
                dict.fromkeys(random_prompt(model, 2 * length), 100) | options["logit_bias"]
            )
            calls.append(partial(model.generate, random_prompt(model, 4), **options))
        with ThreadPoolExecutor(count) as pool:
            return count * length / timed(lambda: list(pool.map(lambda call: call(), calls)))

    with open_model() as model:
        total_rate(1)
        eight, one = alternate(rounds, partial(total_rate, 8), partial(total_rate, 1))
    yield compare("eight streams, against one", eight, one, 1.6, 2.5)


def overheads(open_model: Opener, rounds: int) -> Iterator[Row]:
    """Whole calls by the caller's clock, on a prompt that is cached."""

    def plain(**extra: Any) -> float:
        started = time.perf_counter()
        reply = model.session(**options).chat(QUESTION, **extra)
        return len(reply.tokens) / (time.perf_counter() - started)

    async def streamed() -> float:
        started = time.perf_counter()
        async with model.async_session(**options).stream(QUESTION) as stream:
            async for _ in stream:
                pass
        return len(stream.reply.tokens) / (time.perf_counter() - started)

    with open_model() as model:
        options = endless(model, 32)
        options.update(think=False, presence_penalty=0)
        plain()
        options["max_tokens"] = max(64, int(plain()))  # about a second's worth
        runs = (lambda: asyncio.run(streamed()), plain, partial(plain, schema=CITIES))
        alternate(1, *runs)  # the first schema also indexes the vocabulary
        through_async, base, masked = alternate(rounds, *runs)
    yield compare("AsyncSession stream, against plain", through_async, base, 0.9, 0.98)
    yield compare("under a schema, against plain", masked, base, 0.9, 0.98)


def tool_arguments(open_model: Opener, rounds: int) -> Iterator[Row]:
    """A long call against plain text, after one cached prompt. Forcing the call adds a grammar's cost."""
    schema = {"type": "object", "properties": {"cities": CITIES}, "required": ["cities"]}
    tools = [{"name": "save", "description": "Saves cities.", "parameters": schema}]
    messages = [{"role": "user", "content": QUESTION}]
    length = 128

    def rate(stream: strata.Stream, kind: type) -> float:
        started = time.perf_counter()
        with stream:
            pieces = sum(isinstance(event, kind) for event in stream)
        assert pieces > length / 2, "it did not stream"
        return len(stream.reply.tokens) / (time.perf_counter() - started)

    def call() -> float:
        stream = model.stream(messages, tools=tools, tool_choice="save", think=False, **options)
        return rate(stream, strata.ToolCallDelta)

    def plain() -> float:
        return rate(model.stream(prompt, **options), strata.Text)

    with open_model() as model:
        options = endless(model, length)
        prompt = model.render(messages, tools, think=False)
        alternate(1, call, plain)  # reads the prompt, and indexes the vocabulary
        streamed, base = alternate(rounds, call, plain)
    yield compare("streaming a call's arguments, against plain", streamed, base, 0.95, None)


def choices(open_model: Opener, rounds: int) -> Iterator[Row]:
    """Counts, so one round is enough. Each reply computes the last token itself, for its logits."""
    with open_model() as model:
        messages = [{"role": "user", "content": source_text(model, 1000)}]
        create = strata.openai.client(model).chat.completions.create
        prompt = create(model=model.name, messages=messages, n=4, max_tokens=8).usage.prompt_tokens
        read = model.stats.prompt_tokens - model.stats.cached_tokens
    note = f"{read} against {prompt}"
    yield Row("tokens read for n=4, over the prompt's", [read / prompt], "x", 1.01, 1.0, True, note)


def scores(open_model: Opener, rounds: int) -> Iterator[Row]:
    def cold(call: Callable[[], object]) -> float:
        model.clear_cache()
        return timed(call)

    with open_model() as model:
        ids = model.tokenize(source_text(model, 4000))
        model.generate(ids[:128], max_tokens=1)  # brings the weights into memory
        score = partial(model.score, ids[:1], ids[1:])
        prefill = partial(model.generate, ids, max_tokens=1)
        scoring, reading = alternate(rounds, partial(cold, score), partial(cold, prefill))
        ratios = [a / b for a, b in zip(scoring, reading, strict=True)]
        note = f"{statistics.median(scoring):.1f} s against {statistics.median(reading):.1f} s"
        yield Row("score 4,000 tokens, over reading them", ratios, "x", 1.5, None, True, note)

        tracemalloc.start()
        cold(score)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        note = f"all their logits are {len(ids) * model.logits(ids[:1]).nbytes / 1e6:.0f} MB"
        yield Row("peak of Python's memory while scoring", [peak / 1e6], " MB", note=note)


def busy_thread(open_model: Opener, rounds: int) -> Iterator[Row]:
    def rate() -> float:
        return 200 / timed(partial(model.generate, random_prompt(model, 1), **endless(model, 200)))

    def spin(stop: threading.Event) -> None:
        while not stop.is_set():
            pass

    def rate_beside_spinner() -> float:
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(spin, stop)
            try:
                return rate()
            finally:
                stop.set()

    with tempfile.TemporaryDirectory() as folder:
        flags = "-shared", "-fPIC", f"-I{DIRECTORY / 'include'}"
        # In C, because a Python Backend would take the GIL for every step.
        device = Device(str(compile_c("sleeping_device.c", Path(folder), *flags)))
        with open_model(device=device) as model:
            beside, alone = alternate(rounds, rate_beside_spinner, rate)
    yield compare("beside a busy thread, 5 ms steps", beside, alone, 0.9, 0.98)


def main() -> None:
    everything = (
        turns,
        long_session,
        streams,
        overheads,
        tool_arguments,
        choices,
        scores,
        busy_thread,
    )
    parts = {part.__name__: part for part in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file or a hub name")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    open_model = partial(strata.Model, arguments.model, device="cpu", threads=arguments.threads)
    print_table(row for name in arguments.only for row in parts[name](open_model, arguments.rounds))


if __name__ == "__main__":
    main()
