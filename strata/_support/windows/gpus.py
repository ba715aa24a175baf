"""The GPUs that Windows lists, whether or not a backend can use them, and what they lack."""

import ctypes
import re
import sys
from collections.abc import Iterator, Sequence
from ctypes import wintypes

from strata._support.windows.machine import setting

assert sys.platform == "win32"

# In PCI's numbering.
_NVIDIA = 0x10DE
_AMD = 0x1002
_FIRST_TURING = 0x1E00

_DEVICES = r"SYSTEM\CurrentControlSet\Enum"
_DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"
_PRESENT_IN_CLASS = 0x300
_LONGEST_LIST = 1 << 14  # characters, for some hundred GPUs


def _present() -> list[str]:
    """The id of each, which holds its maker and model. The registry alone also lists those that are gone."""
    ids = ctypes.create_unicode_buffer(_LONGEST_LIST)
    list_devices = ctypes.WinDLL("cfgmgr32").CM_Get_Device_ID_ListW
    failure = list_devices(_DISPLAY_CLASS, ids, wintypes.ULONG(len(ids)), _PRESENT_IN_CLASS)
    return [] if failure else [each for each in "".join(ids).split("\0") if each]


def _names(maker: int, oldest_model: int = 0) -> list[str]:
    names = []
    for device in _present():
        found = re.match(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", device, re.IGNORECASE)
        if found and int(found[1], 16) == maker and int(found[2], 16) >= oldest_model:
            description = str(setting(rf"{_DEVICES}\{device}", "DeviceDesc") or found[0])
            names.append(description.rpartition(";")[2])  # after the place of its translations
    return names


def nvidia_gpus() -> list[str]:
    return _names(_NVIDIA, _FIRST_TURING)


def amd_gpus() -> list[str]:
    return _names(_AMD)


def steps_for_nvidia(oldest_driver: str) -> Iterator[str]:
    if nvidia_gpus():
        yield f"Install NVIDIA's display driver, version {oldest_driver} or later, and restart"


def steps_for_amd(targets: Sequence[str], lacks_runtime: bool) -> Iterator[str]:
    if amd_gpus() and lacks_runtime:
        yield "Install AMD's current display driver (Adrenalin Edition), which holds HIP, and restart"
