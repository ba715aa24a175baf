"""The GPUs that Linux lists, whether or not a backend can use them.

The build runs this file by itself to choose its targets, so it imports only the standard library.
"""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SYSTEM = Path("/sys")
AMD_COMPUTE_DEVICE = Path("/dev/kfd")
AMD_TARGETS = (
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1151"),
    *("gfx1200", "gfx1201", "gfx942", "gfx950"),
)
# In PCI's numbering.
_NVIDIA = 0x10DE
_AMD = 0x1002
_DISPLAY = 0x03  # the top byte of a device's class
_FIRST_TURING = 0x1E00  # the oldest generation that the kernels are built for


def amd_gpus() -> list[str]:
    """The target of each, such as "gfx1100"."""
    found = []
    for path in sorted(SYSTEM.glob("class/kfd/kfd/topology/nodes/*/properties")):
        with suppress(OSError, ValueError):  # a container cannot read those that it was not given
            words = path.read_text().split()
            version = int(words[words.index("gfx_target_version") + 1])
            if version:  # a CPU has 0
                major, rest = divmod(version, 10000)  # two decimal digits each
                minor, stepping = divmod(rest, 100)
                found.append(f"gfx{major}{minor:x}{stepping:x}")
    return found


def _on_the_bus(vendor: int) -> Iterator[tuple[str, int]]:
    """The PCI address and the model of each GPU, with or without a driver."""
    for folder in sorted(SYSTEM.glob("bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            maker, kind, model = (
                int((folder / name).read_text(), 16) for name in ("vendor", "class", "device")
            )
            if maker == vendor and kind >> 16 == _DISPLAY:
                yield folder.name, model


def nvidia_gpus() -> list[str]:
    """The PCI address of each that is recent enough."""
    return [address for address, model in _on_the_bus(_NVIDIA) if model >= _FIRST_TURING]


def nvidia_driver() -> str | None:
    """The version of the one that is loaded."""
    with suppress(OSError):
        return (SYSTEM / "module/nvidia/version").read_text().strip()
    return None


def lacks_amd_driver() -> bool:
    return any(_on_the_bus(_AMD)) and not (SYSTEM / "module/amdgpu").exists()


def may_use_amd_gpus() -> bool | None:
    """None if the device file is not there."""
    return os.access(AMD_COMPUTE_DEVICE, os.R_OK | os.W_OK) if AMD_COMPUTE_DEVICE.exists() else None


def distributions() -> list[str]:
    """This one's name, such as "linuxmint", and then those that it derives from."""
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return [release["ID"], *release.get("ID_LIKE", "").split()]
    return []
