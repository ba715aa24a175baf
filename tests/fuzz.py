"""Coverage-guided fuzzing: python tests/fuzz.py TARGET [libFuzzer's flags], with a name of Targets."""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["strata"]):
    from helpers.fuzzing import Targets

if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-max_len=48", "-len_control=0", "-timeout=20", *sys.argv[2:]]
        atheris.Setup([sys.argv[0], *flags], partial(Targets(Path(folder)), sys.argv[1]))
        atheris.Fuzz()
