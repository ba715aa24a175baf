"""Describe this machine, and check its CPU, GPUs and plug-ins against NumPy: a report for a bug tracker."""

import re
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from strata import StrataError
from strata._binding.engine import Device, DeviceInfo, Pinning, machine
from strata._binding.native import DIRECTORY
from strata._cli.common import add_mtp_argument
from strata._cli.head_report import head_report
from strata._cli.machine_report import describe_host, describe_strata, version
from strata._devices.discovery import VENDORS, DeviceChoice, Found, survey
from strata._devices.prerequisites import missing_steps
from strata._support import host
from strata._support.sizes import show_bytes
from strata._support.system import run_python
from strata.backends._registry import BUILT_IN, installed

if TYPE_CHECKING:
    from strata._devices.conformance.suite import Check

CHECKS = ("op/*", "model/*")
PACKAGES = ("numpy", "cffi", "tokenizers", "minijinja", "llguidance", "huggingface_hub")
PLUG_IN_SECONDS = 300  # room for one that compiles its kernels on first use
FAILURES_SHOWN = 10  # enough to show a pattern, in a report that stays readable
PINNING = {
    Pinning.NONE: "experts are not pinned",
    Pinning.IN_PLACE: "experts are pinned where their file lies in RAM",
    Pinning.AS_COPY: "experts are pinned as a copy, since the driver cannot pin a file",
    Pinning.IN_PART: "only some experts can be pinned",
    Pinning.REFUSED: "the driver pins no experts, which slows prompts",
}


class Finding(NamedTuple):
    text: str
    healthy: bool = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model whose files and MTP head are checked too")
    add_mtp_argument(parser.add_argument)
    parser.add_argument("--device", help="check only this one, in this process")


def describe_machine() -> Iterator[str]:
    yield f"{describe_strata()}, in {DIRECTORY}"
    yield from describe_host()
    yield from host.machine.advice()
    yield ", ".join(map(version, PACKAGES))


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


def describe_video_memory(info: DeviceInfo) -> str:
    display = f"{show_bytes(info.for_display)} more is left free for its display"
    pinning = f"; {show_bytes(info.pinnable)} of RAM may be pinned" if info.pinnable else ""
    return (
        f"{show_bytes(info.total)}, of which the desktop, other programs and the driver hold "
        f"{show_bytes(info.used)}; {display if info.for_display else 'it drives no display'}{pinning}"
    )


def examine_offload(gpu: Found) -> Iterator[Finding]:
    from strata._devices.offload_test import try_offload

    if gpu.info.total:
        yield Finding(f"    memory: {describe_video_memory(gpu.info)}")
    try:
        there, back = gpu.device.measure_link()
        yield Finding(f"    link: {there / 1e9:.1f} GB/s to the GPU, and {back / 1e9:.1f} GB/s back")
        pinning, problem = try_offload(gpu.device)
    except StrataError as error:
        yield _failed("    offload", str(error))
        return
    yield Finding(f"    pinning: {PINNING[pinning]}")
    yield _failed("    offload", problem) if problem else Finding("    offload: right, pinned and not")


def examine_gpus(checks: Mapping[str, "Check"]) -> Iterator[Finding]:
    for vendor in VENDORS:
        found, problems = survey(vendor)
        for gpu in found:
            free = f"{show_bytes(gpu.info.available)} free{', integrated' * gpu.info.integrated}"
            yield examine(f"{gpu.label} ({gpu.info.name}, {free})", gpu.device, checks)
            yield from examine_offload(gpu)
        for problem in problems:
            yield Finding(f"{vendor}: {'another GPU is not' if found else 'no GPU is'} used: {problem}")
        if not found:
            yield from (Finding(f"    {step}.") for step in missing_steps(vendor, problems))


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
