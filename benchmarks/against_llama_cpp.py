"""Alternate `strata bench` with llama-bench on the same files and threads, and time opening a model."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import HERE, Row, alternate, compare, compile_c, print_table

import strata
from strata._gguf import open_pack

SHORT, LONG, DECODE = 512, 4096, 64
Q8_0 = 7  # as general.file_type


def run(*command: object) -> tuple[str, int]:
    """A command's output, and its peak resident bytes."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed with status {os.waitstatus_to_exitcode(status)}")
    return output, usage.ru_maxrss * 1024


def bytes_per_token(path: Path) -> float:
    """The weights that one token reads: the experts it uses, and the embeddings if they are the head too."""
    pack = open_pack(path)
    prefix = pack.metadata["general.architecture"]
    used, experts = (pack.metadata.get(f"{prefix}.expert_{key}", 1) for key in ("used_count", "count"))
    looked_up = {"per_layer_token_embd.weight"}
    if "output.weight" in pack.tensors:
        looked_up.add("token_embd.weight")
    read = [tensor for name, tensor in pack.tensors.items() if name not in looked_up]
    return float(sum(tensor.nbytes * (used / experts if "_exps." in tensor.name else 1) for tensor in read))


@dataclass(frozen=True)
class Result:
    prefill: float
    decode: float
    peak_bytes: int


@dataclass(frozen=True)
class Contest:
    model: Path
    peer: Path
    threads: int

    def ours(self, prompt: int, *decode: int) -> Result:
        output, peak = run(
            *(sys.executable, "-m", "strata", "bench", self.model, "--device", "cpu", "--json"),
            *("--threads", self.threads, "--repeats", 1, "--prompt", prompt, "--decode", *decode),
        )
        rates = json.loads(output)
        return Result(rates[f"prefill {prompt}"], rates.get(f"decode {DECODE}", 0), peak)

    def theirs(self, prompt: int, decode: int, *flags: str) -> Result:
        output, peak = run(
            *(self.peer, "-m", self.model, "-o", "json"),
            *("-t", self.threads, "-r", 1, "-p", prompt, "-n", decode, *flags),
        )
        rates = {test["n_prompt"]: test["avg_ts"] for test in json.loads(output)}
        return Result(rates[prompt], rates.get(0, 0), peak)

    def short(self, rounds: int) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            probe = compile_c("bandwidth.c", Path(folder), "-fopenmp")
            results: list[list[Any]] = alternate(
                rounds,
                lambda: self.theirs(SHORT, DECODE),
                lambda: self.ours(SHORT, DECODE),
                lambda: float(run(probe, self.threads)[0]),
            )
        theirs, ours, bandwidths = results
        yield self._compare(f"prefill {SHORT}", "prefill", ours, theirs, 1.4, 2.5)
        is_q8 = open_pack(self.model).metadata.get("general.file_type") == Q8_0
        yield self._compare("decode", "decode", ours, theirs, *((1.05, None) if is_q8 else (1.25, 1.8)))
        size = bytes_per_token(self.model)
        shares = [100 * our.decode * size / limit for our, limit in zip(ours, bandwidths, strict=True)]
        note = f"{size / 1e6:.0f} MB a token, {statistics.median(bandwidths) / 1e9:.1f} GB/s"
        yield Row(self._name("decode, of bandwidth"), shares, "%", aim=90 if is_q8 else None, note=note)

    def long(self, rounds: int) -> Iterator[Row]:
        # llama-bench's warm-up would read the whole prompt a second time.
        ours, theirs = alternate(rounds, lambda: self.ours(LONG), lambda: self.theirs(LONG, 0, "--no-warmup"))
        yield self._compare(f"prefill {LONG}", "prefill", ours, theirs, 1.4, 2.5)
        with strata.Model(self.model, device="cpu") as model:
            state = model._runtime.engine.bytes_for(LONG)
        size = self.model.stat().st_size
        excess = [(our.peak_bytes - size - state) / 1e6 for our in ours]
        note = f"file {size / 1e6:.0f} MB, KV {state / 1e6:.0f} MB"
        yield Row(self._name("peak memory over file + KV"), excess, " MB", 400, 150, True, note)

    def open(self, rounds: int) -> Iterator[Row]:
        whole, after_import = [], []
        for _ in range(rounds + 1):
            started = time.monotonic()
            output, _ = run(sys.executable, HERE / "first_token.py", self.model, self.threads)
            imported, answered = map(float, output.split())
            whole.append(answered - started)
            after_import.append(answered - imported)
        # The first round only brings the files into the page cache.
        yield Row(self._name("process start to first token"), whole[1:], " s", 2, 0.5, at_most=True)
        yield Row(self._name("Model() to first token"), after_import[1:], " s")

    def _name(self, figure: str) -> str:
        return f"{self.model.stem}: {figure}"

    def _compare(
        self,
        figure: str,
        stage: str,
        ours: list[Result],
        theirs: list[Result],
        must: float,
        aim: float | None,
    ) -> Row:
        rates, bases = ([getattr(result, stage) for result in side] for side in (ours, theirs))
        return compare(self._name(figure), rates, bases, must, aim)


def main() -> None:
    parts = ["short", "long", "open"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=3, help=f"for {LONG} tokens")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    print_table(
        row
        for model in arguments.models
        for part in arguments.only
        for row in getattr(Contest(model, arguments.llama_bench, arguments.threads), part)(
            arguments.long_rounds if part == "long" else arguments.rounds
        )
    )


if __name__ == "__main__":
    main()
