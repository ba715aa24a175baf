"""The Windows build under Wine against the Linux build, by `strata bench`, in alternating runs."""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from common import alternate, compare, print_table

MUST = 0.9


def rates(python: list[str], model: str, threads: int) -> dict[str, float]:
    options = ["--device=cpu", f"--threads={threads}", "--context=2048", "--prompt=512", "--decode=64"]
    command = [*python, "-P", "-m", "strata", "bench", model, *options, "--json"]
    printed = subprocess.check_output(command, text=True)
    return dict(json.loads(printed[printed.index("{") :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("prefix", type=Path, help="from .ci/wine, with the wheel installed there")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = str(arguments.model.resolve())
    windows, linux = alternate(
        arguments.rounds,
        partial(rates, [str(arguments.prefix / "run"), "python"], f"Z:{model}", arguments.threads),
        partial(rates, [sys.executable], model, arguments.threads),
    )
    print_table(
        compare(name, [run[name] for run in windows], [run[name] for run in linux], MUST, None)
        for name in linux[0]
    )


if __name__ == "__main__":
    main()
