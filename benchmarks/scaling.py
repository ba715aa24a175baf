"""How time and memory grow at ten times the prompt, the history and the number of sessions."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from agents import source_text
from common import Row, print_table

import strata

TURN = {"max_tokens": 4, "temperature": 0, "decoder": None}
Work = Callable[[], object]


def prompt(model: strata.Model, size: int) -> Work:
    """Reads `size` tokens."""
    text = source_text(model, 1000) * (size // 1000)
    return lambda: model.chat(text, **TURN)


def history(model: strata.Model, size: int) -> Work:
    """Adds 20 turns to a conversation of `size` messages."""
    roles = "user", "assistant"
    session = model.session(messages=[{"role": roles[i % 2], "content": f"Line {i}."} for i in range(size)])
    session.chat("Go on.", **TURN)
    return lambda: [session.chat("Go on.", **TURN) for _ in range(20)]


def sessions(model: strata.Model, size: int) -> Work:
    """Takes a turn in each of `size` sessions that share a system prompt, and keeps them all open."""
    first = model.session(system=source_text(model, 500))
    first.prefill()
    return lambda: [(fork := first.fork(), fork.chat(f"Question {i}?", **TURN)) for i in range(size)]


def peak_bytes() -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def measure(source: str, part: Callable[[strata.Model, int], Work], size: int) -> tuple[float, int, int]:
    """Seconds of processor time, and the growth of peak memory: all of it, and the state's."""
    with strata.Model(source, device="cpu", threads=1, context=1 << 15) as model:
        model.chat(source_text(model, 600, 5000), **TURN)  # weights and buffers come into memory
        before, state = peak_bytes(), model.stats.state_bytes
        work = part(model, size)
        started = time.process_time()
        kept = work()
        result = time.process_time() - started, peak_bytes() - before, model.stats.state_bytes - state
        del kept
        return result


def rows(source: str) -> Iterator[Row]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for part, size in ((prompt, 2000), (history, 100), (sessions, 100)):
            usual, tenfold = (fresh.submit(measure, source, part, n).result() for n in (size, 10 * size))
            name = f"{part.__name__}, {size} to {10 * size}"
            note = f"{usual[0]:.2f} to {tenfold[0]:.2f} s"
            yield Row(f"{name}: time", [tenfold[0] / usual[0]], "x", note=note)
            note = "{:.0f} to {:.0f} MB, of which state {:.0f} to {:.0f}".format(
                *(each[i] / 1e6 for i in (1, 2) for each in (usual, tenfold))
            )
            yield Row(f"{name}: memory", [tenfold[1] / max(usual[1], 1)], "x", note=note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file or a hub name")
    print_table(rows(parser.parse_args().model))
