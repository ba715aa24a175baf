"""Describe this machine, and check every CPU build's kernels against NumPy."""

import platform
from argparse import ArgumentParser, Namespace
from importlib import metadata

from strata import StrataError
from strata._cli.common import add_mtp_argument
from strata._cli.head_report import head_report
from strata._engine import machine
from strata._native import DIRECTORY, lib
from strata.backends import _checks


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model whose files and MTP head are checked too")
    add_mtp_argument(parser.add_argument)


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} missing"


def main(arguments: Namespace) -> int:
    found = machine()
    print(f"{version('strata-llm')}, ABI {lib.strata_abi_version()}, in {DIRECTORY}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(
        ", ".join(map(version, ("numpy", "cffi", "tokenizers", "minijinja", "llguidance", "huggingface_hub")))
    )
    print(f"{found.threads} threads and {found.memory / 2**30:.1f} GiB of memory may be used")
    if arguments.model:
        print(head_report(arguments.model, arguments.mtp))
    cases = {name: (case, case.expected()) for name, case in _checks.cases().items()}
    healthy = True
    for build in found.cpu_builds:
        try:
            wrong = [
                name
                for name, (case, expected) in cases.items()
                if not case.agrees(case.run(cpu=build), expected)
            ]
        except StrataError as error:
            wrong = [str(error)]
        verdict = f"FAILED: {', '.join(wrong)}" if wrong else f"all {len(cases)} checks agree with NumPy"
        print(f"cpu:{build}{' (default)' * (build == found.cpu_builds[0])}: {verdict}")
        healthy = healthy and not wrong
    return 0 if healthy else 1
