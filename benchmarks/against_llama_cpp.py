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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from common import HERE, Row, alternate, compare, compile_c, print_table

import strata
from strata._gguf import open_pack

SHORT, LONG, DECODE = 512, 4096, 64
Q8_0 = 7  # as general.file_type
# The programs' own warm-ups differ, from one token to the whole prompt. So each runs a short test twice.
NO_WARMUP = {"llama.cpp": ["--no-warmup"], "ik_llama.cpp": ["--warmup", "0"]}
Target = tuple[float | None, float | None]  # must and aim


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


def targets(path: Path) -> dict[str, Target]:
    """Against the faster peer."""
    metadata = open_pack(path).metadata
    if metadata["general.architecture"] == "qwen4exp":
        return {"prefill": (2.0, 3.0), "decode": (1.6, 2.2)}
    if metadata.get("general.file_type") == Q8_0:
        return {"prefill": (1.6, 2.2), "decode": (None, None)}
    return {"prefill": (1.85, 2.5), "decode": (1.3, None)}


@dataclass(frozen=True)
class Result:
    prefill: float
    decode: float
    peak_bytes: int


@dataclass(frozen=True)
class Contest:
    model: Path
    peers: dict[str, list[object]]  # each one's command
    device: str
    threads: int

    def ours(self, prompts: list[int], *decodes: int) -> Result:
        """A length that is given twice is reported from its second run. No peer loads the MTP head."""
        output, peak = run(
            *(sys.executable, "-m", "strata", "bench", self.model, "--device", self.device, "--json"),
            *("--mtp", "none", "--threads", self.threads, "--repeats", 1),
            *("--prompt", *prompts, "--decode", *decodes),
        )
        rates = json.loads(output)
        return Result(rates[f"prefill {prompts[-1]}"], rates.get(f"decode {DECODE}", 0), peak)

    def theirs(self, peer: str, prompt: int, decode: int, runs: int) -> Result:
        """From the last of the runs."""
        output, peak = run(
            *(*self.peers[peer], "-m", self.model, "-o", "json", *NO_WARMUP[peer]),
            *("-t", self.threads, "-r", runs, "-p", prompt, "-n", decode),
        )
        rates = {test["n_prompt"]: test["samples_ts"][-1] for test in json.loads(output)}
        return Result(rates[prompt], rates.get(0, 0), peak)

    def short(self, rounds: int) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            probe = compile_c("bandwidth.c", Path(folder), "-fopenmp")
            results: list[list[Any]] = alternate(
                rounds,
                *(partial(self.theirs, peer, SHORT, DECODE, runs=2) for peer in self.peers),
                lambda: self.ours([SHORT, SHORT], DECODE, DECODE),
                lambda: float(run(probe, self.threads)[0]),
            )
        *theirs, ours, bandwidths = results
        for figure, stage in ((f"prefill {SHORT}", "prefill"), ("decode", "decode")):
            yield self._compare(figure, stage, ours, theirs, targets(self.model)[stage])
        size = bytes_per_token(self.model)
        shares = [100 * our.decode * size / limit for our, limit in zip(ours, bandwidths, strict=True)]
        note = f"{size / 1e6:.0f} MB a token, {statistics.median(bandwidths) / 1e9:.1f} GB/s"
        yield Row(self._name("decode, of bandwidth"), shares, "%", aim=90, note=note)

    def long(self, rounds: int) -> Iterator[Row]:
        peers = (partial(self.theirs, peer, LONG, 0, runs=1) for peer in self.peers)
        *theirs, ours = alternate(rounds, *peers, lambda: self.ours([LONG]))
        yield self._compare(f"prefill {LONG}", "prefill", ours, theirs, (1.4, 2.5))
        with strata.Model(self.model, device="cpu") as model:
            state = model._runtime.engine.bytes_for(LONG)
        size = self.model.stat().st_size
        excess = [(our.peak_bytes - size - state) / 1e6 for our in ours]
        note = f"file {size / 1e6:.0f} MB, KV {state / 1e6:.0f} MB"
        yield Row(self._name("peak memory over file + KV"), excess, " MB", 400, 150, True, note)

    def open(self, rounds: int) -> Iterator[Row]:
        whole, after_import = [], []
        for _ in range(rounds + 1):
            started = time.perf_counter()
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
        self, figure: str, stage: str, ours: list[Result], theirs: list[list[Result]], target: Target
    ) -> Row:
        rates, *others = ([getattr(result, stage) for result in side] for side in (ours, *theirs))
        medians = dict(zip(self.peers, map(statistics.median, others), strict=True))
        row = compare(self._name(figure), rates, max(others, key=statistics.median), *target)
        note = ", ".join(f"{peer} {rate:.1f}" for peer, rate in medians.items())
        return replace(row, note=f"{statistics.median(rates):.1f} tokens/s; {note}")


def main() -> None:
    parts = ["short", "long", "open"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench, as a second peer")
    parser.add_argument("--device", default="cpu", help='one build of the kernels, such as "cpu:avx2"')
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=3, help=f"for {LONG} tokens")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    peers: dict[str, list[object]] = {"llama.cpp": [arguments.llama_bench]}
    if arguments.ik:
        peers["ik_llama.cpp"] = [arguments.ik, "-rtr", 1]  # it repacks the weights while loading
    print_table(
        row
        for model in arguments.models
        for part in arguments.only
        for row in getattr(Contest(model, peers, arguments.device, arguments.threads), part)(
            arguments.long_rounds if part == "long" else arguments.rounds
        )
    )


if __name__ == "__main__":
    main()
