"""From what a user calls a device to the backends that an engine loads."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from strata._binding.engine import Device, DeviceInfo
from strata._binding.native import DIRECTORY, gpu_build, lib, library_name
from strata._devices.prerequisites import NO_HIP_RUNTIME, listed_gpus, missing_steps
from strata._errors import BackendError
from strata._support.sizes import parse_bytes
from strata.backends import Backend, NativeBackend, NumpyBackend
from strata.backends._registry import open_plug_in
from strata.backends._table import Table

logger = logging.getLogger("strata")

DeviceChoice: TypeAlias = str | Backend | NativeBackend | Sequence[str | NativeBackend]
VENDORS = {"cuda": "nvcc", "hip": "ROCm"}  # and what building each backend takes
MOST_GPUS = 64  # of one vendor
PAST_THE_LAST = "there is no GPU"  # how a backend's message then begins


class Found(NamedTuple):
    label: str
    device: Device
    info: DeviceInfo

    def within(self, vram: int | str | None) -> "Found":
        if vram is None or not self.info.available:
            return self
        return self.limited_to(parse_bytes("vram", vram, self.info.available))

    def limited_to(self, size: int) -> "Found":
        limit = max(1, size)
        device = replace(self.device, memory_limit=limit)
        info = device.describe()
        return Found(self.label, device, info._replace(available=max(1, min(info.available, limit))))


def distinct_labels(devices: Sequence[Found]) -> list[str]:
    """One GPU may be named twice."""
    return [found.label + " (2)" * (i and found.label == devices[0].label) for i, found in enumerate(devices)]


def is_built(vendor: str) -> bool:
    return (DIRECTORY / library_name(vendor)).exists()


def _why_unbuilt(vendor: str) -> str:
    problem = f" ({cause})" if (cause := gpu_build(vendor).get("problem")) else ""
    return (
        f"this build has no {vendor} backend{problem}: install {VENDORS[vendor]}, and in strata's source run "
        f"`pip install . --config-settings=cmake.define.STRATA_{vendor.upper()}=ON`"
    )


def open_gpu(vendor: str, index: int) -> Found:
    if not is_built(vendor):
        raise BackendError(_why_unbuilt(vendor))
    if vendor == "hip":
        # A second hardware queue keeps an idle Radeon at full clocks. HIP reads this once, as it starts.
        os.environ.setdefault("GPU_MAX_HW_QUEUES", "1")
    device = Device(vendor, index)
    return Found(f"{vendor}:{index}", device, device.describe())


def survey(vendor: str) -> tuple[list[Found], list[str]]:
    """The vendor's GPUs that open, and why any others do not. The first is often a processor's own."""
    found: list[Found] = []
    problems: list[str] = []
    for index in range(MOST_GPUS):
        try:
            found.append(open_gpu(vendor, index))
        except BackendError as error:
            problem = str(error)
            if index and problem.startswith(PAST_THE_LAST):
                break
            if problem not in problems:
                logger.debug("%s:%d is not used, since %s", vendor, index, problem)
                problems.append(problem)
            if problem.startswith(NO_HIP_RUNTIME):  # each further try would search for it again
                break
    return found, problems


def gpus() -> Iterator[Found]:
    """Every GPU that opens."""
    for vendor in VENDORS:
        yield from survey(vendor)[0]


def _warn_of_unused_gpus() -> None:
    for vendor, kind in (("cuda", "an NVIDIA"), ("hip", "an AMD")):
        if (listed := listed_gpus(vendor)) and (problems := survey(vendor)[1]):
            advice = ". ".join([*problems, *missing_steps(vendor, problems)])
            logger.warning("%s GPU (%s) is not used, since %s", kind, ", ".join(listed), advice)


def _find(device: object) -> Found:
    if isinstance(device, Backend):
        device = Device(Table(device))
    if isinstance(device, NativeBackend):
        device = Device(os.path.abspath(device.path), device.index)
    if isinstance(device, Device):
        info = device.describe()
        return Found(f"{info.name}:{device.index}" if info.available else info.name, device, info)
    if not isinstance(device, str):
        raise TypeError(f"device must be a name, a Backend or a NativeBackend, not {type(device).__name__}")
    if device == "numpy":
        return _find(NumpyBackend())._replace(label=device)
    if match := re.fullmatch(r"(cuda|hip)(?::(\d{1,4}))?", device):
        return open_gpu(match[1], int(match[2] or 0))
    return _find(open_plug_in(device))._replace(label=device)


def find_devices(device: object) -> tuple[list[Found], str | None]:
    """The devices beside the CPU, and the build of the CPU backend if one is named."""
    if device == "auto":
        ranked = sorted(gpus(), key=lambda gpu: (gpu.info.integrated, -gpu.info.available))
        if not ranked or ranked[0].info.integrated:
            _warn_of_unused_gpus()
        return ranked[:1], None
    if isinstance(device, str) and device.partition(":")[0] == "cpu":
        return [], device.partition(":")[2] or None
    if not isinstance(device, list | tuple):
        return [_find(device)], None
    if len(device) > 1 and isinstance(device[-1], str) and device[-1].startswith("cpu:"):
        return find_devices(device[:-1])[0], find_devices(device[-1])[1]
    if not 1 <= len(device) <= lib.STRATA_MOST_DEVICES:
        raise ValueError(f"device must list one or two GPUs, not {len(device)}")
    if len(device) == 1:
        return find_devices(device[0])
    if any(each in ("auto", "cpu") for each in device):
        raise ValueError("a list of devices must name GPUs; the CPU always helps them")
    found = [_find(each) for each in device]
    if not all(each.info.available for each in found):
        raise ValueError("only devices with memory of their own can share a model")
    return found, None
