"""Check an NVIDIA GPU, then time synthetic models on it, and print one table.

The models are written to --folder one at a time; in /dev/shm that takes 64 GB of RAM. It needs nvidia-ml-py.

--ada is for the Ada build (docs/performance.md): it has limits of its own, and offloads to 8 threads of AVX2.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gpu_work as work
import synthetic_flash_next
import synthetic_gpt_oss
import synthetic_qwen35moe
import synthetic_tower
from common import HERE, Row, alternate, compare, print_table, timed
from gpu_profile import overlap, profile
from gpu_rates import (
    SAMPLING,
    Routes,
    Watch,
    decode_rate,
    endless,
    prefill_rate,
    random_ids,
    total_rate,
    varied,
    verification_ms,
)

import strata
from strata._cli.bench import LONG_PROMPTS, LONG_REPLY, blank_figure, draw

CHECKS = (
    "libstrata/test_gpu.py",
    "libstrata/test_gpu_products.py",
    "libstrata/test_picks.py",
    "loading/test_offload.py",
    "scheduling/test_repeatable.py",
)
MINI = HERE.parent / "tests/data/flash-next-mini/flash-next-mini-Q8_0.gguf"
Limits = tuple[float, ...]  # must, and aim
MOST_UNIFORM_HITS = 0.45  # with more, the cache has found favourites, and it is not the worst case


class Bench:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments, self.watch = folder, arguments, Watch()
        self._written: tuple[object, Path] | None = None

    def file(self, write: Callable[..., Path] = synthetic_flash_next.write_model, **options: Any) -> Path:
        if not self._written or self._written[0] != (write, options):
            for old in self.folder.iterdir():
                old.unlink()
            layers = {"layers": self.arguments.layers} if self.arguments.layers else {}
            one_file = write in (synthetic_qwen35moe.write_model, synthetic_gpt_oss.write_model)
            path = self.folder / ("model.gguf" if one_file else "model")
            self._written = ((write, options), write(path, **layers, **options))
        return self._written[1]

    def open(self, path: Path, **options: Any) -> strata.Model:
        self.watch.reset()
        if self.arguments.ada and "vram" in options:
            options = {"device": ["cuda:0", "cpu:avx2"], "threads": 8} | options
        started = time.perf_counter()
        self.model = strata.Model(path, **options)
        self.opening = time.perf_counter() - started
        print(f"\n{options}: opened in {self.opening:.1f} s\n{self.model.plan}\n", file=sys.stderr)
        return self.model

    def row(
        self, name: str, measure: Callable[[], float], unit: str, *limits: float, warm: bool = True
    ) -> Row:
        if warm:
            measure()
        before = self.model.stats
        # Once warm, the peaks are known, and the watch would only compete for the driver and a core.
        with self.watch.paused if warm else nullcontext():
            samples = [measure() for _ in range(self.arguments.rounds if warm else 1)]
        self.routes = Routes.between(before, self.model.stats, len(samples))
        if warm and any(word in name for word in self.arguments.profile):
            profile(name, measure)
        return Row(name, samples, unit, *limits, at_most=unit == " ms", note=str(self.routes))

    def limits(self, own: Limits, ada: Limits = ()) -> Limits:
        return ada if self.arguments.ada else own

    def decode(self, name: str, *limits: float) -> Row:
        return self.row(
            f"{name}: decode", lambda: decode_rate(self.model, varied(self.model, 129)), "", *limits
        )

    def against(self, name: str, rate: Callable[[], float], base: Callable[[], float], *limits: float) -> Row:
        rate()
        with self.watch.paused:
            return compare(name, *alternate(self.arguments.rounds, rate, base), *limits)

    def turns(self, name: str, limits: dict[int, Limits]) -> Iterator[Row]:
        prefix = random_ids(20_000)
        self.model.generate([*prefix, 5], max_tokens=1)
        for new, own in limits.items():
            measure = partial(work.first_token_ms, self.model, prefix, new)
            yield self.row(f"{name}: first token, {new:,} new after 20K", measure, " ms", *own)

    def beside_a_stream(self, name: str) -> Iterator[Row]:
        pauses = []

        def beside() -> float:
            rate, pause = work.beside_a_stream(self.model, alone)
            pauses.append(pause)
            return rate

        alone = partial(prefill_rate, self.model, 4096)
        yield self.against(f"{name}: prefill 4,096 beside a stream, against alone", beside, alone, 0.6, 0.85)
        yield Row(f"{name}: that stream's longest pause", [max(pauses)], " s", 1.2, 0.25, at_most=True)

    def prefill(self, name: str, length: int, *limits: float) -> Row:
        return self.row(f"{name}: prefill {length:,}", lambda: prefill_rate(self.model, length), "", *limits)

    def verification(self, name: str, rows: int, *limits: float) -> Row:
        return self.row(
            f"{name}: verification batch of {rows} with its drafts",
            lambda: verification_ms(self.model, rows - 1),
            " ms",
            *limits,
        )

    def memory(self, name: str, gpu: float, host: float | None) -> Iterator[Row]:
        yield Row(f"{name}: peak on the GPU", [self.watch.gpu], " GiB", gpu, at_most=True)
        yield Row(f"{name}: peak on the host", [self.watch.host], " GiB", host, at_most=True)


def sampled_rate(model: strata.Model, **options: Any) -> float:
    return decode_rate(model, endless(model, 129) | options)


def resident(b: Bench) -> Iterator[Row]:
    name = "resident"
    with b.open(b.file()) as model:
        yield Row(f"{name}: opening, from the page cache", [b.opening], " s", 6, 3, at_most=True)
        yield b.row(
            f"{name}: decode", partial(sampled_rate, model, **SAMPLING), "", *b.limits((240, 330), (205, 290))
        )
        yield b.prefill(name, 4096, *b.limits((9000, 18000)))
        yield b.prefill(name, 22000, *b.limits((14000, 22000), (10500, 16000)))
        yield b.verification(name, 4, *b.limits((7.5, 5.5), (9, 6.5)))
        yield b.verification(name, 8, *b.limits((11.5, 8)))
        for streams, limits in ((8, b.limits((800, 1200), (650, 1000))), (32, b.limits((1300, 2200)))):
            yield b.row(f"{name}: {streams} streams", partial(total_rate, model, streams, 129), "", *limits)
        yield from b.turns(name, {200: b.limits((70, 35))})


def samplers(b: Bench) -> Iterator[Row]:
    with b.open(b.file()) as model:
        top_k = partial(sampled_rate, model, **SAMPLING)
        for options in ({}, {"top_p": 0.95}, {"logprobs": 5}, {"presence_penalty": -0.5}):
            rate = partial(sampled_rate, model, temperature=0.7, **options)
            yield b.against(f"resident: no top-k, {options}, against top-k 40", rate, top_k, 0.93, 0.99)
        rate = partial(sampled_rate, model, temperature=0.7, schema=work.PEOPLE)
        yield b.against("resident: no top-k, a JSON schema, against top-k 40", rate, top_k, 0.9, 0.98)


def uniform(b: Bench) -> Iterator[Row]:
    with b.open(b.file(), vram="24GiB"):
        row = b.decode("24 GiB, uniform", *b.limits((70, 110), (72, 95)))
        void = b.routes.hit_rate > MOST_UNIFORM_HITS
        yield replace(row, must=None, aim=None, note=f"void, with {row.note}") if void else row
        yield b.prefill("24 GiB, uniform", 4096, *b.limits((4300, 7000)))
        yield b.prefill("24 GiB, uniform", 22000, *b.limits((12500, 16000), (9500, 14000)))
        yield from b.beside_a_stream("24 GiB, uniform")
        if b.arguments.long:
            yield from long_prompts(b)
            yield idle(b)
        yield from b.memory("24 GiB, uniform", 24, 56)


def idle(b: Bench) -> Row:
    with b.watch.paused:  # its own work would count
        time.sleep(1)
        spent = time.process_time()
        busy = max(time.sleep(2) or b.watch.busy() for _ in range(5))
        spent = time.process_time() - spent
    return Row(
        "24 GiB: CPU while idle for 10 s", [10 * spent], "%", 1, at_most=True, note=f"GPU {busy}% busy"
    )


def long_prompts(b: Bench) -> Iterator[Row]:
    """Each is read cold, and 256 tokens follow it. The last goes on, once, to fill the context."""
    model, rates, name = b.model, {}, "24 GiB, uniform"

    def read(prompt: list[int]) -> float:
        return len(prompt) / timed(lambda: model.generate(prompt, max_tokens=1, decoder=None))

    def reply(prompt: list[int]) -> Row:
        return b.row(
            f"{name}: decode at {len(prompt):,}",
            lambda: decode_rate(model, varied(model, LONG_REPLY), after=prompt),
            "",
            warm=False,
        )

    for length in LONG_PROMPTS:
        reads, replies = [], []
        for _ in range(b.arguments.rounds):
            reads.append(read(prompt := random_ids(length)))
            replies += (row := reply(prompt)).samples
        yield Row(f"{name}: cold prompt of {length:,}", reads, "")
        yield replace(row, samples=replies)
        rates |= {f"prefill {length}": median(reads), f"decode {length}": median(replies)}
    for stage in ("prefill", "decode"):
        ratio = rates[f"{stage} 239000"] / rates[f"{stage} 22000"]
        yield Row(f"{name}: {stage} at 239K against 22K", [ratio], "x", 0.75, 0.95)
    draw(
        figure := blank_figure(),
        f"Synthetic Flash-Next, uniform routing, in 24 GiB of an {b.watch.name}",
        rates,
    )
    figure.savefig(b.arguments.long)
    read(prompt := prompt + random_ids(model.context - len(prompt) - LONG_REPLY - 2))
    yield reply(prompt)


def skewed(b: Bench) -> Iterator[Row]:
    name = "24 GiB, skew 0.5"
    with b.open(b.file(skew=0.5), vram="24GiB") as model:
        decode_rate(model, varied(model, 384))
        yield b.decode(name, *b.limits((175, 230), (155, 200)))
        yield b.verification(name, 4, *b.limits((20, 10)))
        yield b.prefill(name, 4096)
        yield from b.turns(name, {50: (120, 60), 200: (220, 130), 1000: (450, 250)})
        yield from b.beside_a_stream(name)
        yield from b.memory(name, 24, 56)


def documents(b: Bench) -> Iterator[Row]:
    """Each runs once, since it is long."""
    with b.open(b.file(skew=0.5), vram="24GiB") as model, b.watch.paused:
        work.answer_documents(model, [random_ids(work.DOCUMENT)], 1)
        one, two = (
            work.answer_documents(model, [random_ids(work.DOCUMENT) for _ in range(2 * at_once)], at_once)
            for at_once in (1, 2)
        )
        note = f"{1 / two:.2f} against {1 / one:.2f} s a document"
        yield Row(
            "24 GiB, skew 0.5: documents two at a time, against one", [two / one], "x", 1.15, 1.4, note=note
        )
        one = work.answer_documents(model, work.random_texts(2), 1)
        batch = work.run_batch(model, work.random_texts(8))
        note = f"{1 / batch:.2f} against {1 / one:.2f} s a document"
        yield Row(
            "24 GiB, skew 0.5: eight through strata.batch, against one",
            [batch / one],
            "x",
            1.3,
            1.8,
            note=note,
        )


def sharing(b: Bench) -> Iterator[Row]:
    """The GPU has other users in this process: PyTorch, and then a second Model."""
    with b.open(b.file(skew=0.5), vram="24GiB") as model:

        def beside(other: Callable[[Any], object]) -> float:
            with work.in_background(other):
                return alone()

        def use_second(stop: Any) -> None:
            while not stop.is_set():
                with strata.Model(MINI) as second:
                    second.generate("Hello", max_tokens=32)

        alone = partial(decode_rate, model, varied(model, 129))
        decode_rate(model, varied(model, 384))
        for name, other, aim in (("PyTorch", work.use_pytorch, 0.9), ("a second Model", use_second, None)):
            yield b.against(
                f"24 GiB, skew 0.5: decode beside {name}, against alone",
                partial(beside, other),
                alone,
                None,
                aim,
            )


def brief(b: Bench, name: str, path: Path, *limits: float, **options: Any) -> Iterator[Row]:
    """The limits are the prefill's."""
    with b.open(path, **options) as model:
        if "ram" in options:
            yield Row(f"{name}: opening", [b.opening], " s")
            yield b.row(
                f"{name}: first prefill 4,096", partial(prefill_rate, model, 4096), "", *limits, warm=False
            )
        decode_rate(model, varied(model, 256))
        yield b.decode(name)
        yield b.prefill(name, 4096, *limits)
        yield from b.memory(
            name, float(options.get("vram", "80GiB")[:-3]), float(options.get("ram", "56GiB")[:-3])
        )


def small(b: Bench) -> Iterator[Row]:
    yield from brief(b, "12 GiB, 6 threads, skew 0.5", b.file(skew=0.5), 3500, 5000, vram="12GiB", threads=6)


def repeatable(b: Bench) -> Iterator[Row]:
    path = b.file(skew=0.5)
    yield from brief(b, "24 GiB, repeatable, skew 0.5", path, vram="24GiB", repeatable=True)


def little_ram(b: Bench) -> Iterator[Row]:
    """The first shard is on disk, and out of the page cache."""
    path = b.file(skew=0.5)
    with tempfile.TemporaryDirectory(dir=b.arguments.disk) as disk:
        for file in b.folder.iterdir():
            shutil.copy(file, disk)
        for ram, limits in (("36GiB", (2000, 4000)), ("24GiB", ())):
            for copy in Path(disk).iterdir():
                evict(copy)
            name = f"24 GiB, {ram} of RAM, skew 0.5"
            yield from brief(b, name, Path(disk, path.name), *limits, vram="24GiB", ram=ram)


def evict(path: Path) -> None:
    """From the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def full_table(b: Bench) -> Iterator[Row]:
    """The whole n-gram table is on disk, and out of the page cache."""
    with tempfile.TemporaryDirectory(dir=b.arguments.disk) as disk:

        def write(stem: Path, **options: Any) -> Path:
            Path(f"{stem}-00002-of-00002.gguf").symlink_to(table := Path(disk, "table.gguf"))
            path = synthetic_flash_next.write_model(stem, **options)
            evict(table)
            return path

        path = b.file(write, skew=0.5, ple_rows=20_000_000)
        yield from brief(b, "24 GiB, 29 GB table on disk, skew 0.5", path, vram="24GiB")


def two_gpus(b: Bench) -> Iterator[Row]:
    """Two logical devices on one GPU. They share its cores and its link, so this shows only their cost."""
    rates = []
    for name, device, vram in (
        ("one device of 48 GiB", "cuda:0", "48GiB"),
        ("two of 24 GiB", ["cuda:0"] * 2, "24GiB"),
    ):
        with b.open(b.file(skew=0.5), device=device, vram=vram) as model:
            decode_rate(model, varied(model, 256))
            yield (row := b.decode(f"{name}, skew 0.5"))
            rates.append(row.samples)
            yield b.row(f"{name}: prefill 40,000", lambda: prefill_rate(model, 40_000), "", warm=False)
            if isinstance(device, list):
                share = overlap(lambda: prefill_rate(model, 40_000))
                yield Row(f"{name}: time in which both compute that prompt", [100 * share], "%")
    yield Row(
        "two devices against one: decode", [two / one for one, two in zip(*rates, strict=True)], "x", 0.9
    )


def qwen(b: Bench) -> Iterator[Row]:
    path = b.file(synthetic_qwen35moe.write_model, skew=0.5)
    yield from brief(b, "Qwen3.6-35B-A3B, resident", path)
    yield from brief(b, "Qwen3.6-35B-A3B, 12 GiB, skew 0.5", path, vram="12GiB")


def gpt_oss(b: Bench) -> Iterator[Row]:
    path = b.file(synthetic_gpt_oss.write_model, skew=0.5)
    with b.open(path):
        name = "gpt-oss-120b, resident"
        yield (row := b.decode(name))
        share = 100 * synthetic_gpt_oss.bytes_per_token(path) / b.watch.bandwidth()
        yield Row(f"{name}: share of the memory's bandwidth", [share * rate for rate in row.samples], "%")
        yield b.prefill(name, 4096)
    yield from brief(b, "gpt-oss-120b, 24 GiB, skew 0.5", path, vram="24GiB", ram="72GiB")


def picture(b: Bench) -> Iterator[Row]:
    """It needs Pillow."""
    path = b.file()
    tower = synthetic_tower.write_tower(b.folder / "tower.gguf", synthetic_flash_next.D)
    with b.open(path, vision=tower) as model:
        measure = partial(work.tower_ms, model, 1024)
        yield b.row("resident: the tower, on a picture of 1024 x 1024", measure, " ms", 120, 40)


PARTS = [
    resident,
    samplers,
    picture,
    uniform,
    skewed,
    documents,
    sharing,
    small,
    repeatable,
    two_gpus,
    qwen,
    gpt_oss,
    little_ram,
    full_table,
]


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=["check", *parts], help=f"some of: check, {', '.join(parts)}")
    add("--folder", default="/dev/shm")
    add("--disk", help="a folder on a real disk (default: the temporary one)")
    add("--ada", action="store_true", help="the installed strata is the Ada build")
    add("--rounds", type=int, default=3)
    add("--layers", type=int, help="fewer than the model has, for a quick look")
    add(
        "--long", metavar="PLOT", help="`uniform` goes on to 262,144 tokens, and draws its rates in this file"
    )
    add("--profile", nargs="*", default=[], metavar="WORDS", help="profile the rows whose names hold these")
    arguments = parser.parse_args()
    if "check" in arguments.parts:
        tests = [HERE.parent / "tests" / name for name in CHECKS]
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "-k",
                "(gpu or test_gpu) and not (shim or fake or mini or smollm)",
                *tests,
            ],
            check=True,
        )
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments)
        print_table(row for name in arguments.parts if name != "check" for row in parts[name](bench))


if __name__ == "__main__":
    main()
