"""Ten times the documents: the time of a job, and the peak memory of its processes."""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from batch_common import passages
from common import HERE, Row, alternate, print_table

import strata
from strata.batch import Question

MINI = HERE.parent / "tests/data/flash-next-mini/flash-next-mini-Q8_0.gguf"
QUESTIONS = {
    "python": Question("Is it about Python?", choices=["yes", "no"]),
    "level": Question("How hard is it?", choices=["easy", "hard"]),
    "code": Question("Does it show code?", schema={"type": "boolean"}),
    "title": Question("Give it a title.", schema={"type": "string", "maxLength": 24}),
    "pages": Question("How many pages has it?", schema={"type": "integer", "minimum": 0, "maximum": 99}),
}


def write_corpus(source: str, path: Path, count: int, tokens: int) -> None:
    """Each document is the same words in another order: equal work, and no prefix to share."""
    with strata.Model(source) as model:
        words = passages(model, 1, tokens)[0].split()
    shuffled = (" ".join(random.Random(seed).sample(words, len(words))) for seed in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in shuffled))


def job(source: str, corpus: Path) -> tuple[float, int]:
    """Seconds, without opening the model; and the peak bytes of this process plus the extractor's."""
    with strata.Model(source) as model, tempfile.TemporaryDirectory() as folder:
        summary = strata.batch.run(model, corpus, QUESTIONS, out=Path(folder, "rows.jsonl"), think=False)
    assert not summary.failed
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return summary.seconds, 1024 * (own + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def in_new_process(source: str, corpus: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, source, corpus).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(MINI))
    parser.add_argument("--documents", type=int, default=30, help="in the smaller job")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        corpora = {Path(folder, f"{scale}.jsonl"): scale * arguments.documents for scale in (1, 10)}
        for path, count in corpora.items():
            write_corpus(arguments.model, path, count, arguments.tokens)
        runs = (partial(in_new_process, arguments.model, path) for path in corpora)
        few, many = alternate(arguments.rounds, *runs)

    def row(name: str, at: int, must: float, scale: float, unit: str) -> Row:
        ratios = [large[at] / small[at] for small, large in zip(few, many, strict=True)]
        note = f"last round: {many[-1][at] / scale:.1f} against {few[-1][at] / scale:.1f} {unit}"
        return Row(
            f"{name} of ten times {arguments.documents} documents", ratios, "x", must, None, True, note
        )

    print_table([row("time", 0, 11, 1, "s"), row("memory", 1, 1.2, 1e6, "MB")])


if __name__ == "__main__":
    main()
