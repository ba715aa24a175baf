"""Decides which GPU backends to build, with what and for what. docs/amd.md has the rules.

Writes gpus.cmake for the build, and gpus.json, from which the package says why a backend is absent.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().parents[1]
GPUS = runpy.run_path(str(SOURCE.parent / "strata" / "_support" / "linux" / "gpus.py"))
AMD_TARGETS = (
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1151"),
    *("gfx1200", "gfx1201", "gfx942", "gfx950"),
)
CUDA_TARGETS = ["75", "80", "90", "100", "120"]  # a target's code also serves its later minor versions
OLDEST_DRIVERS = {"12": "525", "13": "580"}  # for each major version of CUDA
PROBE = ["-std=c++20", f"-I{SOURCE}", f"-I{SOURCE / 'include'}", "-c", str(SOURCE / "gpu/vendor/runtime.h")]

Settings = dict[str, Any]


class UnbuildableError(Exception):
    pass


def run(*command: object, seconds: float | None = 900) -> str:
    try:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnbuildableError(str(error)) from None
    if done.returncode:
        lines = (done.stderr + done.stdout).splitlines() or ["no message"]
        cause = next((line for line in lines if re.search(r"\b(error|fatal) *:", line)), lines[0])
        raise UnbuildableError(f"{Path(str(command[0])).name} failed: {cause.strip()}")
    return done.stdout


def output_of(*command: object) -> str | None:
    try:
        return run(*command)
    except UnbuildableError:
        return None


def first_file(paths: Iterable[Path | str | None]) -> Path | None:
    return next((Path(path) for path in paths if path and Path(path).is_file()), None)


def folders_in(*variables: str) -> list[Path]:
    return [Path(os.environ[name]) for name in variables if os.environ.get(name)]


def named_targets(choice: str, every: Iterable[str]) -> list[str]:
    if choice.upper() == "ALL":
        return list(every)
    return [] if choice.upper() in ("AUTO", "ON") else re.findall(r"[^,; ]+", choice)


def settle(named: list[str], wanted: list[str], is_known: Callable[[str], bool], compiler: Path) -> list[str]:
    """Every named target must be known to the compiler. Of others, one is enough."""
    targets = list(dict.fromkeys(named or wanted))
    unknown = [target for target in targets if not is_known(target)]
    if unknown == targets or (named and unknown):
        raise UnbuildableError(f"{compiler} cannot build for {', '.join(unknown)}")
    return [target for target in targets if target not in unknown]


def cuda_root(nvcc: Path) -> Path | str:
    """The folder that holds its headers. nvcc may be a script that lies elsewhere."""
    settings = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    )
    found = re.search(r'INCLUDES="-I([^"]*)"', settings.stderr)
    return Path(found[1]).resolve().parent if found else ""


def find_cuda(choice: str, given: str, folder: Path) -> Settings:
    if sys.platform == "win32":
        raise UnbuildableError("for Windows, it is built only on Linux")
    roots = [*folders_in("CUDA_HOME", "CUDA_PATH"), Path("/usr/local/cuda"), Path("/opt/cuda")]
    usual = [shutil.which("nvcc"), *(root / "bin/nvcc" for root in roots)]
    given = given or os.environ.get("CUDACXX", "")
    if not (nvcc := first_file([shutil.which(given)] if given else usual)):
        raise UnbuildableError(f"{given or 'nvcc'} was not found")
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or ""
    gpus = [major + minor for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)]
    known = {number for number in re.findall(r"sm_(\d+)", run(nvcc, "--list-gpu-code")) if int(number) >= 75}
    named = [target.removeprefix("sm_").removesuffix("a") for target in named_targets(choice, CUDA_TARGETS)]
    targets = settle(named, gpus or CUDA_TARGETS, known.__contains__, nvcc)
    run(nvcc, "-x", "cu", f"-arch=sm_{targets[0]}", "-Xcompiler=-fPIC", *PROBE, "-o", folder / "probe.o")
    run(nvcc, f"-arch=sm_{targets[0]}", "--shared", folder / "probe.o", "-o", folder / "probe.so")
    architectures = [f"{target}{'a' * (target == '90')}-real" for target in targets]  # wgmma needs the "a"
    if targets == CUDA_TARGETS:
        architectures.append("100-virtual")  # which the driver compiles for later GPUs
    release = re.search(r"release (\d+)", run(nvcc, "--version"))
    return {
        "compiler": nvcc,
        "root": cuda_root(nvcc),
        "targets": [f"sm_{target}" for target in targets],
        "architectures": architectures,
        "driver": OLDEST_DRIVERS.get(release[1], "") if release else "",
    }


def rocm_roots() -> Iterator[Path]:
    yield from folders_in("ROCM_PATH", "HIP_PATH")
    # An isolated build cannot import from the environment that it is for, but it can look there.
    yield Path(sysconfig.get_path("platlib"), "_rocm_sdk_core")
    prefixes = [Path(tool).resolve().parents[1] for tool in [shutil.which("hipconfig")] if tool]
    for prefix in [*folders_in("VIRTUAL_ENV", "CONDA_PREFIX"), *prefixes]:
        yield from prefix.glob("lib/python3*/site-packages/_rocm_sdk_core")
        yield prefix
    yield from (Path("/opt/rocm"), *sorted(Path("/opt").glob("rocm-*"), reverse=True), Path("/usr"))


def hip_runtime(root: Path) -> Path | None:
    """AMD's wheels hold no links, so the library goes by its full name there."""
    patterns = (f"{folder}/libamdhip64.so.[67]" for folder in ("lib", "lib64", "lib/*-linux-gnu"))
    return first_file(path for pattern in patterns for path in root.glob(pattern))


def has_hip_headers(root: Path) -> bool:
    """Those of version 6 or later."""
    header = first_file([root / "include/hip/hip_runtime_api.h"])
    return bool(header and b"hipGetDevicePropertiesR0600" in header.read_bytes())


def find_hip(choice: str, given: str, folder: Path) -> Settings:
    roots = [Path(given)] if given else rocm_roots()
    if not (root := next(filter(has_hip_headers, roots), None)):
        raise UnbuildableError(f"no ROCm 6 or 7 with HIP's headers was found{f' in {given}' * bool(given)}")
    own = [root / place / "bin/clang++" for place in ("lib/llvm", "llvm", "lib64/rocm/llvm")]
    own += [root / place / "bin/clang++.exe" for place in ("lib/llvm", ".")]
    others = (shutil.which(f"clang++{suffix}") for suffix in (*(f"-{n}" for n in range(30, 16, -1)), ""))
    if not (clang := first_file([*own, *others])):
        raise UnbuildableError(f"the ROCm in {root} has no clang++, and none is on the PATH")
    flags = ["-x", "hip", f"--rocm-path={root}"]
    if bitcode := first_file(root / place / "amdgcn/bitcode/ocml.bc" for place in ("lib/llvm", ".", "lib")):
        flags.append(f"--rocm-device-lib-path={bitcode.parent}")

    # WSL has no list in /sys. The tool that asks the runtime has had two names.
    listings = (output_of(clang.with_name(tool)) for tool in ("offload-arch", "amdgpu-arch"))
    gpus = GPUS["amd_gpus"]() or next(filter(None, listings), "").split()
    gpus = [gpu for gpu in gpus if re.fullmatch(r"gfx(103.|11..|120.|942|950)", gpu)]
    if choice.upper() == "AUTO" and not gpus:
        raise UnbuildableError("no supported AMD GPU was found")

    def is_known(target: str) -> bool:
        return output_of(clang, "-###", *flags, f"--offload-arch={target}", *PROBE) is not None

    named = named_targets(choice, AMD_TARGETS)
    targets = settle(named, gpus or AMD_TARGETS, is_known, clang)
    run(clang, *flags, f"--offload-arch={targets[0]}", *PROBE, "-o", folder / "probe.o")
    runtime = hip_runtime(root)
    return {
        "compiler": clang,
        "targets": targets,
        "flags": flags,
        "headers": root / "include",
        "runtime_folder": runtime.parent if runtime else "",
    }


def main(folder: str, cuda: str, nvcc: str, hip: str, rocm: str) -> None:
    found: dict[str, Settings] = {}
    for vendor, find, choice, given in (("cuda", find_cuda, cuda, nvcc), ("hip", find_hip, hip, rocm)):
        option = f"STRATA_{vendor.upper()}"
        try:
            if choice.upper() in ("OFF", "NO", "FALSE", "0", ""):
                found[vendor] = {"problem": f"{option} was OFF"}
            else:
                found[vendor] = find(choice, given, Path(folder))
        except UnbuildableError as error:
            if choice.upper() != "AUTO":
                sys.exit(f"{option} is {choice}, but {error}")
            found[vendor] = {"problem": str(error)}
    told = {
        vendor: {name: settings[name] for name in ("targets", "driver", "problem") if name in settings}
        for vendor, settings in found.items()
    }
    Path(folder, "gpus.json").write_text(json.dumps(told))
    Path(folder, "gpus.cmake").write_text(
        "".join(
            f"set({vendor}_{name} [==[{';'.join(value) if isinstance(value, list) else value}]==])\n"
            for vendor, settings in found.items()
            for name, value in settings.items()
        )
    )


if __name__ == "__main__":
    main(*(argument.partition("=")[2] for argument in sys.argv[1:]))
