"""What a user still has to install or allow before a GPU can be used, with the command."""

from collections.abc import Iterator, Sequence

from strata._binding.native import gpu_build
from strata._support import gpus as system

NVIDIA_COMMANDS = {
    "ubuntu": "`sudo ubuntu-drivers install nvidia:{driver}-open`",
    "debian": "add NVIDIA's CUDA repository, run `sudo apt install nvidia-open`",
    "fedora": "add RPM Fusion, run `sudo dnf install akmod-nvidia xorg-x11-drv-nvidia-cuda`",
    "arch": "`sudo pacman -S nvidia-open nvidia-utils`",
}
HIP_COMMAND = "`pip install --index-url https://repo.amd.com/rocm/whl-multi-arch/ rocm-sdk-core`"
NO_HIP_RUNTIME = "AMD's HIP runtime"  # how the backend's message begins when it has none that it can use


def listed_gpus(vendor: str) -> list[str]:
    """Those that the system knows of, whether or not they can be used."""
    return system.nvidia_gpus() if vendor == "cuda" else system.amd_gpus()


def _for_nvidia() -> Iterator[str]:
    oldest = gpu_build("cuda").get("driver")
    if not oldest or not system.nvidia_gpus():
        return
    loaded = system.nvidia_driver()
    if loaded and int(loaded.partition(".")[0]) >= int(oldest):
        yield "In a container, pass `--gpus all`. After an update of the driver, restart"
        return
    commands = [NVIDIA_COMMANDS[name] for name in system.distributions() if name in NVIDIA_COMMANDS]
    how = commands[0].format(driver=oldest) if commands else "take it from your distribution"
    present = f"this machine has {loaded}" if loaded else "none is loaded"
    yield f"Install NVIDIA's driver {oldest} or later ({present}): {how}, and restart"


def _for_amd(problems: Sequence[str]) -> Iterator[str]:
    listed, targets = system.amd_gpus(), gpu_build("hip").get("targets", [])
    if system.lacks_amd_driver():
        yield "Load AMD's kernel driver: `sudo modprobe amdgpu`"
    elif not listed:
        return
    elif not set(listed) & set(targets):
        yield f"This build has code only for {', '.join(targets)}"
        return
    elif (allowed := system.may_use_amd_gpus()) is None:
        yield "There is no /dev/kfd. In a container, pass `--device /dev/kfd --device /dev/dri`"
    elif not allowed:
        yield "Allow yourself to use it: `sudo usermod -aG render,video $USER`, and log in again"
    if any(problem.startswith(NO_HIP_RUNTIME) for problem in problems):
        yield f"Install HIP 6 or 7 from your distribution, or into this environment: {HIP_COMMAND}"


def missing_steps(vendor: str, problems: Sequence[str]) -> list[str]:
    """`problems` are the backend's reasons for opening no GPU. Those that blame the build say enough."""
    if any(problem.startswith("this build has no") for problem in problems):
        return []
    return list(_for_nvidia() if vendor == "cuda" else _for_amd(problems))
