"""What a user still has to install or allow before a GPU can be used, with the command."""

from collections.abc import Sequence

from strata._binding.native import gpu_build
from strata._support.host import gpus

NO_HIP_RUNTIME = "AMD's HIP runtime"  # how the backend's message begins when it has none that it can use


def listed_gpus(vendor: str) -> list[str]:
    """Those that the system knows of, whether or not they can be used."""
    return gpus.nvidia_gpus() if vendor == "cuda" else gpus.amd_gpus()


def missing_steps(vendor: str, problems: Sequence[str]) -> list[str]:
    """`problems` are the backend's reasons for opening no GPU. Those that blame the build say enough."""
    if any(problem.startswith("this build has no") for problem in problems):
        return []
    build = gpu_build(vendor)
    if vendor == "cuda":
        return list(gpus.steps_for_nvidia(build["driver"])) if build.get("driver") else []
    lacks_runtime = any(problem.startswith(NO_HIP_RUNTIME) for problem in problems)
    return list(gpus.steps_for_amd(build.get("targets", []), lacks_runtime))
