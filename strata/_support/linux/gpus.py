"""The GPUs that Linux lists, whether or not a backend can use them, and what they lack.

The build runs this file by itself to choose its targets, so it imports only the standard library.
"""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

SYSTEM = Path("/sys")
AMD_COMPUTE_DEVICE = Path("/dev/kfd")
_NVIDIA_COMMANDS = {
    "ubuntu": "`sudo ubuntu-drivers install nvidia:{driver}-open`",
    "debian": "add NVIDIA's CUDA repository, run `sudo apt install nvidia-open`",
    "fedora": "add RPM Fusion, run `sudo dnf install akmod-nvidia xorg-x11-drv-nvidia-cuda`",
    "arch": "`sudo pacman -S nvidia-open nvidia-utils`",
}
_HIP_COMMAND = "`pip install --index-url https://repo.amd.com/rocm/whl-multi-arch/ rocm-sdk-core`"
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
            words = path.read_text("ascii").split()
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
                int((folder / name).read_text("ascii"), 16) for name in ("vendor", "class", "device")
            )
            if maker == vendor and kind >> 16 == _DISPLAY:
                yield folder.name, model


def nvidia_gpus() -> list[str]:
    """The PCI address of each that is recent enough."""
    return [address for address, model in _on_the_bus(_NVIDIA) if model >= _FIRST_TURING]


def _nvidia_driver() -> str | None:
    """The version of the one that is loaded."""
    with suppress(OSError):
        return (SYSTEM / "module/nvidia/version").read_text("ascii").strip()
    return None


def _lacks_amd_driver() -> bool:
    return any(_on_the_bus(_AMD)) and not (SYSTEM / "module/amdgpu").exists()


def _may_use_amd_gpus() -> bool | None:
    """None if the device file is not there."""
    return os.access(AMD_COMPUTE_DEVICE, os.R_OK | os.W_OK) if AMD_COMPUTE_DEVICE.exists() else None


def _distributions() -> list[str]:
    """This one's name, such as "linuxmint", and then those that it derives from."""
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return [release["ID"], *release.get("ID_LIKE", "").split()]
    return []


def steps_for_nvidia(oldest_driver: str) -> Iterator[str]:
    """What a user has to do, given that no GPU of NVIDIA's could be opened."""
    if not nvidia_gpus():
        return
    loaded = _nvidia_driver()
    if loaded and int(loaded.partition(".")[0]) >= int(oldest_driver):
        yield "In a container, pass `--gpus all`. After an update of the driver, restart"
        return
    commands = [_NVIDIA_COMMANDS[name] for name in _distributions() if name in _NVIDIA_COMMANDS]
    how = commands[0].format(driver=oldest_driver) if commands else "take it from your distribution"
    present = f"this machine has {loaded}" if loaded else "none is loaded"
    yield f"Install NVIDIA's driver {oldest_driver} or later ({present}): {how}, and restart"


def steps_for_amd(targets: Sequence[str], lacks_runtime: bool) -> Iterator[str]:
    """Likewise. `targets` are those that the build has code for."""
    listed = amd_gpus()
    if _lacks_amd_driver():
        yield "Load AMD's kernel driver: `sudo modprobe amdgpu`"
    elif not listed:
        return
    elif not set(listed) & set(targets):
        yield f"This build has code only for {', '.join(targets)}"
        return
    elif (allowed := _may_use_amd_gpus()) is None:
        yield "There is no /dev/kfd. In a container, pass `--device /dev/kfd --device /dev/dri`"
    elif not allowed:
        yield "Allow yourself to use it: `sudo usermod -aG render,video $USER`, and log in again"
    if lacks_runtime:
        yield f"Install HIP 6 or 7 from your distribution, or into this environment: {_HIP_COMMAND}"
