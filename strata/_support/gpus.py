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
# In PCI's numbering.
_NVIDIA = 0x10DE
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


def nvidia_gpus() -> list[str]:
    """The PCI address of each that is recent enough."""
    found = []
    for folder in sorted(SYSTEM.glob("bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            vendor = int((folder / "vendor").read_text(), 16)
            kind = int((folder / "class").read_text(), 16)
            model = int((folder / "device").read_text(), 16)
            if vendor == _NVIDIA and kind >> 16 == _DISPLAY and model >= _FIRST_TURING:
                found.append(folder.name)
    return found
