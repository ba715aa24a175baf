"""How much each expert was used, kept in a `cache_dir` so that the next run starts with the right ones."""

import logging
from pathlib import Path

import numpy as np

from strata._binding.engine import Engine
from strata._errors import SessionFileError
from strata._gguf import Pack
from strata._gguf.fingerprint import fingerprint
from strata._support.checked_file import read_file, write_file

logger = logging.getLogger("strata")
MAGIC = b"STRATAex"


class ExpertScores:
    def __init__(self, cache_dir: Path, pack: Pack) -> None:
        self._path = cache_dir / "experts" / f"{fingerprint({**pack.tensors, **pack.head})[:24]}.scores"

    def read(self) -> list[float]:
        if not self._path.exists():
            return []
        try:
            data = read_file(self._path, MAGIC)[1]
            scores: list[float] = np.frombuffer(b"" if data is None else data.data, "<f4").tolist()
        except (SessionFileError, ValueError) as error:
            logger.warning("the saved expert scores are dropped: %s", error)
            return []
        return scores

    def write(self, engine: Engine) -> None:
        if not engine.describe().routes:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_file(self._path, MAGIC, {}, engine.expert_scores().view(np.uint8))
        except OSError as error:
            logger.warning("the expert scores could not be saved: %s", error)
