"""What the benchmarks share: alternating runs, the table and the C compiler."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
HERE = Path(__file__).parent


@dataclass
class Row:
    """The median of `samples`, against limits that it should reach, or stay under if `at_most`."""

    name: str
    samples: Sequence[float]
    unit: str
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    note: str = ""

    def __str__(self) -> str:
        median = statistics.median(self.samples)
        spread = f"{min(self.samples):.4g} to {max(self.samples):.4g} ({len(self.samples)})"
        must, aim = (self._limit(limit, median) for limit in (self.must, self.aim))
        return _line(self.name, f"{median:.4g}{self.unit}", must, aim, spread, self.note)

    def _limit(self, limit: float | None, figure: float) -> str:
        if limit is None:
            return ""
        met = figure <= limit if self.at_most else figure >= limit
        return f"{limit:g}{self.unit} {'met' if met else 'short'}"


def _line(name: str, figure: str, must: str, aim: str, spread: str, note: str) -> str:
    return f"{name:<66}{figure:>10}  {must:<14}{aim:<14}{spread:<24}{note}".rstrip()


def print_table(rows: Iterable[Row]) -> None:
    print(_line("", "median", "must", "aim", "range (rounds)", ""))
    for row in rows:
        print(row, flush=True)


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def alternate(rounds: int, *runs: Callable[[], T]) -> list[list[T]]:
    """Each run's results. They take turns, forwards and then backwards, so that drift favours none."""
    results: list[list[T]] = [[] for _ in runs]
    order = list(enumerate(runs))
    for _ in range(rounds):
        for index, run in order:
            results[index].append(run())
        order.reverse()
    return results


def compare(
    name: str, rates: Sequence[float], bases: Sequence[float], must: float | None, aim: float | None
) -> Row:
    """Rates over the base rates of the same rounds."""
    note = f"{statistics.median(rates):.1f} against {statistics.median(bases):.1f} tokens/s"
    return Row(
        name, [rate / base for rate, base in zip(rates, bases, strict=True)], "x", must, aim, note=note
    )


def compile_c(name: str, folder: Path, *flags: str) -> Path:
    """Build one of this folder's C files into `folder`."""
    built = folder / Path(name).stem
    subprocess.run(["cc", "-O3", "-march=native", *flags, HERE / name, "-o", built], check=True)
    return built
