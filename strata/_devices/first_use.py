"""A GPU that strata has never run on has its kernels and offload tested once, and the outcome is kept."""

import hashlib
import logging
import re
from dataclasses import replace
from pathlib import Path

from strata._binding.native import DIRECTORY, library_name
from strata._devices.discovery import VENDORS, Found
from strata._errors import SessionFileError
from strata._support.checked_file import read_file, write_file
from strata._support.folders import cache_home

logger = logging.getLogger("strata")

MAGIC = b"STRATAgp"
PROVEN = re.compile(r"NVIDIA H[12]00\b")


def _path_for(gpu: Found) -> Path:
    """An AMD GPU's name holds its runtime's version, so a new runtime is tested again, as is a new build."""
    library = (DIRECTORY / library_name(str(gpu.device.source))).stat()
    key = hashlib.sha256(f"{gpu.info.name} {library.st_size} {library.st_mtime_ns}".encode())
    return cache_home() / "cards" / key.hexdigest()[:24]


def _recall(path: Path) -> tuple[list[str], list[str]] | None:
    try:
        match read_file(path, MAGIC)[0] if path.exists() else None:
            case {"stand_ins": list(fallbacks), "shapes": list(shapes)}:
                return fallbacks, shapes
    except SessionFileError as error:
        logger.debug("the GPU is tested again: %s", error)
    return None


def _examine(gpu: Found, path: Path) -> tuple[list[str], list[str]]:
    from strata._devices import offload_test, self_test, tuning  # slow to import, and needed once

    logger.info("testing and timing %s, once", gpu.info.name)
    fallbacks = self_test.fallbacks_for(gpu)
    fallbacks += offload_test.fallbacks_for(gpu, fallbacks)
    shapes = tuning.fastest_shapes(gpu.device, fallbacks)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, MAGIC, {"card": gpu.info.name, "stand_ins": fallbacks, "shapes": shapes}, None)
    except OSError as error:
        logger.warning("the GPU will be tested again next time, since this could not be saved: %s", error)
    return fallbacks, shapes


def _choices_for(gpu: Found) -> list[str]:
    path = _path_for(gpu)
    fallbacks, shapes = _recall(path) or _examine(gpu, path)
    if fallbacks:
        logger.warning(
            "the fastest way to run failed its test on %s, so it runs more slowly, with %s. "
            "Please report this, with the output of `strata doctor`",
            gpu.info.name,
            ", ".join(fallbacks),
        )
    return [*fallbacks, *shapes]


def with_kernels_chosen(gpu: Found, repeatable: bool) -> Found:
    if gpu.device.source not in VENDORS:
        return gpu
    choices = [] if PROVEN.match(gpu.info.name) else _choices_for(gpu)
    # The rounding of the faster kernels follows a step's size, which other requests can change.
    choices += ["plain-delta", "whole-sums"] * repeatable
    return gpu._replace(device=replace(gpu.device, options=" ".join(choices)))
