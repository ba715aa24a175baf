"""Check an NVIDIA GPU, then time synthetic models on it, and print one table.

The models are written to --folder one at a time; in /dev/shm that takes 56 GB of RAM. It needs nvidia-ml-py.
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
from pathlib import Path
from statistics import median
from typing import Any

import synthetic_flash_next
import synthetic_qwen35moe
from common import HERE, Row, print_table, timed
from gpu_profile import overlap, profile
from gpu_rates import Routes, Watch, forced_rate, prefill_rate, random_ids, sampled, verification_ms

import strata
from strata._cli.bench import LONG_PROMPTS, LONG_REPLY, blank_figure, draw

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
            self._written = (
                (write, options),
                write(
                    self.folder / ("model.gguf" if write is synthetic_qwen35moe.write_model else "model"),
                    **layers,
                    **options,
                ),
            )
        return self._written[1]

    def open(self, path: Path, **options: Any) -> strata.Model:
        self.watch.reset()
        started = time.perf_counter()
        self.model = strata.Model(path, **options)
        print(
            f"\n{options}: opened in {time.perf_counter() - started:.1f} s\n{self.model.plan}\n",
            file=sys.stderr,
        )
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
        self.routes = Routes.between(before, self.model.stats)
        if warm and any(word in name for word in self.arguments.profile):
            profile(name, measure)
        return Row(name, samples, unit, *limits, at_most=unit == " ms", note=str(self.routes))

    def decode(self, name: str, *limits: float, **options: Any) -> Row:
        return self.row(f"{name}: decode", lambda: forced_rate(self.model, **options), "", *limits)

    def prefill(self, name: str, length: int, *limits: float) -> Row:
        return self.row(f"{name}: prefill {length:,}", lambda: prefill_rate(self.model, length), "", *limits)

    def window(self, name: str, *limits: float) -> Row:
        return self.row(
            f"{name}: window of 4 with its drafts", lambda: verification_ms(self.model), " ms", *limits
        )

    def memory(self, name: str, gpu: float, host: float | None) -> Iterator[Row]:
        yield Row(f"{name}: peak on the GPU", [self.watch.gpu], " GiB", gpu, at_most=True)
        yield Row(f"{name}: peak on the host", [self.watch.host], " GiB", host, at_most=True)


def resident(b: Bench) -> Iterator[Row]:
    with b.open(b.file()) as model:
        yield b.decode("resident", 180, 330)
        yield b.row(
            "resident: generate(), sampled", lambda: sampled(model, 129, None).timings.decode_rate, ""
        )
        yield b.prefill("resident", 4096, 9000, 18000)
        yield b.prefill("resident", 22000, 10000, 22000)
        yield b.window("resident", 10, 5.5)
        yield b.decode("resident, eight streams", 550, 1200, streams=8, steps=48)


def uniform(b: Bench) -> Iterator[Row]:
    with b.open(b.file(), vram="24GiB"):
        row = b.decode("24 GiB, uniform", 70, 110)
        void = b.routes.hit_rate > MOST_UNIFORM_HITS
        yield replace(row, must=None, aim=None, note=f"void, with {row.note}") if void else row
        yield b.prefill("24 GiB, uniform", 4096, 4300, 7000)
        yield b.prefill("24 GiB, uniform", 22000, 8000, 16000)
        if b.arguments.long:
            yield from long_prompts(b)
        yield from b.memory("24 GiB, uniform", 24, 56)
        yield idle(b)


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
            lambda: forced_rate(model, LONG_REPLY, after=prompt),
            "",
            warm=False,
        )

    for length in LONG_PROMPTS:
        reads, replies = [], []
        for _ in range(b.arguments.rounds):
            reads.append(read(prompt := random_ids(model, length)))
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
    read(prompt := prompt + random_ids(model, model.context - len(prompt) - LONG_REPLY - 2))
    yield reply(prompt)


def skewed(b: Bench) -> Iterator[Row]:
    with b.open(b.file(skew=0.5), vram="24GiB") as model:
        forced_rate(model, 384)
        yield b.decode("24 GiB, skew 0.5", 120, 220)
        yield b.window("24 GiB, skew 0.5", 20, 10)
        prefix = random_ids(model, 20_000)
        model.generate([*prefix, 5], max_tokens=1)

        def first_token() -> float:
            prompt, started = prefix + random_ids(model, 200), time.perf_counter()
            assert model.generate(prompt, max_tokens=1).usage.cached_tokens >= len(prefix)
            return 1000 * (time.perf_counter() - started)

        yield b.row("24 GiB, skew 0.5: first token, 200 new after 20K", first_token, " ms", 400, 200)
        yield from b.memory("24 GiB, skew 0.5", 24, 56)


def brief(b: Bench, name: str, path: Path, **options: Any) -> Iterator[Row]:
    with b.open(path, **options) as model:
        forced_rate(model, 256)
        yield b.decode(name)
        yield b.prefill(name, 4096)
        yield from b.memory(
            name, float(options.get("vram", "80GiB")[:-3]), float(options.get("ram", "56GiB")[:-3])
        )


def small(b: Bench) -> Iterator[Row]:
    yield from brief(b, "12 GiB, 6 threads, skew 0.5", b.file(skew=0.5), vram="12GiB", threads=6)


def little_ram(b: Bench) -> Iterator[Row]:
    """The first shard is on disk, and out of the page cache."""
    path = b.file(skew=0.5)
    with tempfile.TemporaryDirectory(dir=b.arguments.disk) as disk:
        for file in b.folder.iterdir():
            with open(shutil.copy(file, disk), "rb") as copy:
                os.fsync(copy.fileno())
                os.posix_fadvise(copy.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for ram in ("36GiB", "24GiB"):
            yield from brief(
                b, f"24 GiB, {ram} of RAM, skew 0.5", Path(disk, path.name), vram="24GiB", ram=ram
            )


def full_table(b: Bench) -> Iterator[Row]:
    """The whole n-gram table is on disk, and out of the page cache."""
    with tempfile.TemporaryDirectory(dir=b.arguments.disk) as disk:

        def write(stem: Path, **options: Any) -> Path:
            Path(f"{stem}-00002-of-00002.gguf").symlink_to(table := Path(disk, "table.gguf"))
            path = synthetic_flash_next.write_model(stem, **options)
            with table.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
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
            forced_rate(model, 256)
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


PARTS = [resident, uniform, skewed, small, two_gpus, qwen, little_ram, full_table]


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=["check", *parts], help=f"some of: check, {', '.join(parts)}")
    add("--folder", default="/dev/shm")
    add("--disk", help="a folder on a real disk (default: the temporary one)")
    add("--rounds", type=int, default=3)
    add("--layers", type=int, help="fewer than the model has, for a quick look")
    add(
        "--long", metavar="PLOT", help="`uniform` goes on to 262,144 tokens, and draws its rates in this file"
    )
    add("--profile", nargs="*", default=[], metavar="WORDS", help="profile the rows whose names hold these")
    arguments = parser.parse_args()
    if "check" in arguments.parts:
        tests = [HERE.parent / "tests" / name for name in ("test_gpu.py", "test_offload.py")]
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "gpu", *tests], check=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder), arguments)
        print_table(row for name in arguments.parts if name != "check" for row in parts[name](bench))


if __name__ == "__main__":
    main()
