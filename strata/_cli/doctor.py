"""Describe this machine, and check its CPU, GPUs and plug-ins against NumPy: a report for a bug tracker."""

import platform
import re
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

from strata import StrataError
from strata._binding.engine import Device, machine
from strata._binding.native import DIRECTORY, lib
from strata._cli.common import add_mtp_argument
from strata._cli.head_report import head_report
from strata._devices.discovery import VENDORS, DeviceChoice, gpus, open_gpu
from strata._support.sizes import show_bytes
from strata._support.system import processor_name, run_python
from strata.backends._registry import BUILT_IN, installed

if TYPE_CHECKING:
    from strata._devices.conformance.suite import Check

CHECKS = ("op/*", "model/*")
PACKAGES = ("numpy", "cffi", "tokenizers", "minijinja", "llguidance", "huggingface_hub")
PLUG_IN_SECONDS = 300  # room for one that compiles its kernels on first use
FAILURES_SHOWN = 10  # enough to show a pattern, in a report that stays readable


class Finding(NamedTuple):
    text: str
    healthy: bool = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model whose files and MTP head are checked too")
    add_mtp_argument(parser.add_argument)
    parser.add_argument("--device", help="check only this one, in this process")


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} missing"


def describe_machine() -> Iterator[str]:
    found = machine()
    abi = lib.strata_abi_version()
    yield f"{version('strata-llm')}, ABI {abi >> 16}.{abi & 0xFFFF}, in {DIRECTORY}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield ", ".join(map(version, PACKAGES))
    yield (
        f"{processor_name()}: {found.threads} threads and {show_bytes(found.memory)} of memory may be used"
    )


def examine(label: str, device: DeviceChoice | Device, checks: Mapping[str, "Check"]) -> Finding:
    from strata._devices.conformance.runner import run_checks

    try:
        report = run_checks(device, checks)
    except StrataError as error:
        cause = traceback.format_exception(error.__cause__) if error.__cause__ else []
        return _failed(label, str(error), *"".join(cause).splitlines())
    ran = [result for result in report.results if result.status != "declined"]
    if failures := report.failures:
        return _failed(label, f"{len(failures)} of {len(ran)} checks", *map(str, failures[:FAILURES_SHOWN]))
    return Finding(f"{label}: " + (f"all {len(ran)} checks agree with NumPy" if ran else "it takes no op"))


def _failed(label: str, cause: str, *details: str) -> Finding:
    return Finding("\n    ".join([f"{label}: FAILED: {cause}", *details]), healthy=False)


def examine_gpus(checks: Mapping[str, "Check"]) -> Iterator[Finding]:
    found = list(gpus())
    for gpu in found:
        about = (
            f"{gpu.info.name}, {show_bytes(gpu.info.available)} free{', integrated' * gpu.info.integrated}"
        )
        yield examine(f"{gpu.label} ({about})", gpu.device, checks)
    for vendor in VENDORS:
        if not any(gpu.label.startswith(vendor) for gpu in found):
            try:
                open_gpu(vendor, 0)
            except StrataError as error:
                yield Finding(f"{vendor}: no GPU is used: {error}")


def examine_plug_in(name: str) -> Finding:
    """In a process of its own, so that a crash or a hang is a finding too."""
    if name in BUILT_IN:
        return _failed(name, "a plug-in cannot have the name of a built-in device")
    try:
        done = run_python(["-m", "strata", "doctor", f"--device={name}"], PLUG_IN_SECONDS)
    except TimeoutError as error:
        return _failed(name, str(error))
    if verdict := re.search(rf"^{re.escape(name)}: .*", done.stdout, re.MULTILINE | re.DOTALL):
        return Finding(verdict[0].rstrip(), done.status == 0)
    return _failed(name, f"it ended the process: {done.ending}", *done.stderr.splitlines()[-FAILURES_SHOWN:])


def findings(only: str | None) -> Iterator[Finding]:
    from strata._devices.conformance.runner import choose  # no other command needs it

    checks = choose(CHECKS)
    if only:
        yield examine(only, only, checks)
        return
    for index, build in enumerate(machine().cpu_builds):
        yield examine(f"cpu:{build}{' (default)' * (index == 0)}", f"cpu:{build}", checks)
    yield from examine_gpus(checks)
    for entry in installed():
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "a package"
        yield Finding(f"{package} installs the backend {entry.name} = {entry.value}")
        yield examine_plug_in(entry.name)


def main(arguments: Namespace) -> int:
    print(*describe_machine(), sep="\n", flush=True)
    if arguments.model:
        print(head_report(arguments.model, arguments.mtp))
    healthy = True
    for finding in findings(arguments.device):
        print(finding.text, flush=True)
        healthy = healthy and finding.healthy
    return 0 if healthy else 1
