"""The GPUs that Linux lists, whether or not a backend can use them.

The build runs this file by itself to choose its targets, so it imports only the standard library.
"""

from contextlib import suppress
from pathlib import Path

SYSTEM = Path("/sys")
AMD_TARGETS = (
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1151"),
    *("gfx1200", "gfx1201", "gfx942", "gfx950"),
)
_NVIDIA, _DISPLAY, _FIRST_TURING = 0x10DE, 0x03, 0x1E00  # in PCI's numbering


def amd_gpus() -> list[str]:
    """The target of each, such as "gfx1100"."""
    found = []
    for path in sorted(SYSTEM.glob("class/kfd/kfd/topology/nodes/*/properties")):
        with suppress(OSError, ValueError):  # a container cannot read those that it was not given
            words = path.read_text().split()
            if version := int(words[words.index("gfx_target_version") + 1]):  # a CPU has 0
                found.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return found


def nvidia_gpus() -> list[str]:
    """The PCI address of each that is recent enough."""
    found = []
    for folder in sorted(SYSTEM.glob("bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            vendor, kind, model = (
                int((folder / name).read_text(), 16) for name in ("vendor", "class", "device")
            )
            if vendor == _NVIDIA and kind >> 16 == _DISPLAY and model >= _FIRST_TURING:
                found.append(folder.name)
    return found
