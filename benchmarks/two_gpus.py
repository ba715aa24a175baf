"""A simulation: how much faster two GPUs read a long prompt than one.

The real planner, scheduler and engine drive timed_device.c, a stand-in that only takes time, over a model of
Flash-Next's shapes. It shows how well the two are kept busy, and says nothing of any real GPU's speed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import compare, compile_c, print_table, timed
from synthetic_flash_next import write_model

import strata
from strata.backends import NativeBackend

LINKS = {"PCIe 4 x16": 25e9, "PCIe 4 x8": 12.5e9}  # in bytes a second; most boards halve it for two cards


def prompt_rate(model_file: Path, library: Path, count: int, tokens: int) -> float:
    """With `repeatable` the CPU takes no expert, so this machine's speed hardly counts."""
    devices = [NativeBackend(library, index) for index in range(count)]
    prompt = np.random.default_rng(0).integers(200_000, size=tokens).tolist()
    options = {"context": tokens + 1024, "ram": "128GiB", "threads": 1, "repeatable": True}
    with strata.Model(model_file, device=devices, **options) as model:
        return tokens / timed(lambda: model.generate(prompt, max_tokens=1))


def rate_in_a_child(model_file: Path, library: Path, count: int, tokens: int) -> float:
    command = [sys.executable, __file__, f"--tokens={tokens}", "--child", model_file, library, str(count)]
    return float(subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": str(library)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=128_000)
    parser.add_argument(
        "--slowdown", type=float, default=1, help="of the GPUs, so that a slow or busy host counts for less"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if child := arguments.child:
        print(prompt_rate(Path(child[0]), Path(child[1]), int(child[2]), arguments.tokens))
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model_file = write_model(Path(folder, "flash"), ple_rows=1000, fill=False)
        for name, rate in LINKS.items():
            flags = "-shared", "-fPIC", "-ffinite-math-only", f"-I{strata.get_include()}", f"-DLINK={rate}"
            library = compile_c("timed_device.c", Path(folder), *flags, f"-DSLOWDOWN={arguments.slowdown}")
            one, two = (
                arguments.slowdown * rate_in_a_child(model_file, library, count, arguments.tokens)
                for count in (1, 2)
            )
            rows.append(compare(f"simulated: two GPUs over one, each on {name}", [two], [one], 1.7, 1.9))
    print_table(rows)


if __name__ == "__main__":
    main()
