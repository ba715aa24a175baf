"""A card that strata has never run on has its kernels tested and timed once, and the outcome is kept."""

import hashlib
import logging
import re
from dataclasses import replace
from pathlib import Path

from strata._devices import VENDORS, Found
from strata._errors import SessionFileError
from strata._native import DIRECTORY
from strata._source import cache
from strata._storage import read_file, write_file

logger = logging.getLogger("strata")

MAGIC = b"STRATAgp"
PROVEN = re.compile(r"NVIDIA H[12]00\b")


def _path_for(card: Found) -> Path:
    """An AMD card's name holds its runtime's version, so a new runtime is tested again, as is a new build."""
    library = (DIRECTORY / f"libstrata-{card.device.source}.so").stat()
    key = hashlib.sha256(f"{card.info.name} {library.st_size} {library.st_mtime_ns}".encode())
    return cache.home() / "cards" / key.hexdigest()[:24]


def _recall(path: Path) -> tuple[list[str], list[str]] | None:
    try:
        match read_file(path, MAGIC)[0] if path.exists() else None:
            case {"stand_ins": list(stand_ins), "shapes": list(shapes)}:
                return stand_ins, shapes
    except SessionFileError as error:
        logger.debug("the card is tested again: %s", error)
    return None


def _examine(card: Found, path: Path) -> tuple[list[str], list[str]]:
    from strata.testing import _self_test, _tuning  # slow to import, and needed once

    logger.info("testing and timing %s, once", card.info.name)
    stand_ins = _self_test.stand_ins_for(card)
    shapes = _tuning.fastest_shapes(card.device, stand_ins)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, MAGIC, {"card": card.info.name, "stand_ins": stand_ins, "shapes": shapes}, None)
    except OSError as error:
        logger.warning("the card will be tested again next time, since this could not be saved: %s", error)
    return stand_ins, shapes


def _choices_for(card: Found) -> list[str]:
    path = _path_for(card)
    stand_ins, shapes = _recall(path) or _examine(card, path)
    if stand_ins:
        logger.warning(
            "fast kernels gave wrong results on %s, so it runs more slowly, with %s. "
            "Please report this, with the output of `strata doctor`",
            card.info.name,
            ", ".join(stand_ins),
        )
    return [*stand_ins, *shapes]


def with_kernels_chosen(card: Found, repeatable: bool) -> Found:
    if card.device.source not in VENDORS:
        return card
    choices = [] if PROVEN.match(card.info.name) else _choices_for(card)
    # The chunked kernel's rounding follows where a prompt is cut, and other requests can move the cuts.
    choices += ["plain-delta"] * repeatable
    return card._replace(device=replace(card.device, options=" ".join(choices)))
