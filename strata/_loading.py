"""From a model's name and a few limits to a running engine."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any

from strata._engine import PAGE_TOKENS, Device, Engine, machine
from strata._errors import BackendError, ModelFileError, OutOfMemoryError
from strata._gguf import Pack
from strata._options import check_number
from strata._program import KvFormat
from strata.architectures import _describe
from strata.backends import Backend, NumpyBackend
from strata.backends._table import Table

logger = logging.getLogger("strata")

LONGEST_CONTEXT = 1 << 24
_UNITS = {"": 1, "b": 1} | {
    f"{p}{i}b": base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))
}


def parse_bytes(name: str, size: int | str, whole: int) -> int:
    """A size such as "24GiB". A negative one leaves that much of `whole` free."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(-?\d+(?:\.\d+)?)\s*([a-z]*)\s*", size.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f'{name} must be a size such as "16GiB", not {size!r}')
        size = int(float(match[1]) * _UNITS[match[2]])
    count: int = check_number(name, size, int, -(2**62), 2**62)
    return max(0, whole + count if count < 0 else count)


def choose_backend(device: str | Backend) -> dict[str, Any]:
    """The arguments of `Engine` that select a device."""
    if isinstance(device, Backend):
        return {"devices": [Device(Table(device))]}
    if not isinstance(device, str):
        raise TypeError(f"device must be a name or a Backend, not {type(device).__name__}")
    if device == "numpy":
        return {"devices": [Device(Table(NumpyBackend()))]}
    name, _, build = device.partition(":")
    if name in ("cuda", "hip"):
        return {"devices": [Device(name, int(build or 0))], "max_rows": 4096}
    if device != "auto" and name != "cpu":
        raise BackendError(f'there is no backend for the device {device!r}; this build has "cpu" and "numpy"')
    return {"cpu": build or None}


def engine_opener(
    *, device: str | Backend, context: int | None, kv: KvFormat, ram: int | str | None, threads: int | None
) -> Callable[[Pack], tuple[Engine, int]]:
    """Check the arguments now, before any download. The result opens an engine, and gives its context too."""
    if kv not in ("int8", "f16"):
        raise ValueError(f'kv must be "int8" or "f16", not {kv!r}')
    context = None if context is None else check_number("context", context, int, 1, LONGEST_CONTEXT)
    threads = 0 if threads is None else check_number("threads", threads, int, 1, 1024)
    backend = choose_backend(device)
    memory = machine().memory
    memory = memory if ram is None else parse_bytes("ram", ram, memory)

    def open_engine(pack: Pack) -> tuple[Engine, int]:
        file, program = _describe(pack, kv)
        if context and context > file.context:
            logger.warning(
                "the model was trained on %d tokens, and may degrade before %d", file.context, context
            )
        # Weights are mapped, so the system can page them; state gets a quarter even if they do not all fit.
        limit = max(int(0.9 * memory) - sum(map(os.path.getsize, pack.paths)), memory // 4, 1)
        try:
            engine = Engine(
                program, context=context or file.context, threads=threads, state_limit=limit, **backend
            )
        except ModelFileError as error:  # the engine does not know whose program it is
            file.refuse(str(error).removeprefix(f"{pack.paths[0]}: "))
        room = limit - engine.bytes_for(0)
        fits = room // engine.page_bytes * PAGE_TOKENS if engine.page_bytes else LONGEST_CONTEXT * (room >= 0)
        if fits < (context or 1):
            needed = engine.bytes_for(context or 1)
            engine.close()
            raise OutOfMemoryError(
                f"a context of {context or 1:,} tokens needs {needed:,} bytes of state, and memory leaves "
                f"room for {limit:,}, or {max(fits, 0):,} tokens: lower `context`, or raise `ram`"
            )
        return engine, context or min(file.context, fits)

    return open_engine
