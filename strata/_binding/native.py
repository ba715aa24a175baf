"""libstrata, bound with cffi from the declarations that the build read from its headers."""

import json
from pathlib import Path
from typing import Any

import _strata_native
import numpy as np
from numpy.typing import NDArray

from strata._errors import BackendError, ModelFileError, OutOfMemoryError
from strata._support.host import files

DIRECTORY = Path(_strata_native.__file__).parent
ENGINE_LIBRARY = DIRECTORY / f"libstrata{files.LIBRARY_SUFFIX}"
ffi: Any = _strata_native.ffi
lib: Any = ffi.dlopen(str(ENGINE_LIBRARY))


def get_include() -> str:
    """The folder that holds strata.h and strata_backend.h, for a compiler's -I."""
    return str(DIRECTORY / "include")


def library_name(backend: str) -> str:
    """Of the file in DIRECTORY, for a backend such as "hip" or "cpu-avx2"."""
    return f"libstrata-{backend}{files.LIBRARY_SUFFIX}"


def gpu_build(vendor: str) -> dict[str, Any]:
    """What the build noted of a GPU backend: its "targets" and oldest "driver", or else the "problem"."""
    try:
        return dict(json.loads((DIRECTORY / "gpus.json").read_bytes())[vendor])
    except (OSError, ValueError, KeyError):
        return {}


class AbortedError(Exception):
    """A step was aborted on request, and changed nothing."""


_ERRORS: dict[int, type[Exception]] = {
    lib.STRATA_BAD_ARGUMENT: ValueError,
    lib.STRATA_BAD_MODEL: ModelFileError,
    lib.STRATA_CONTEXT_FULL: ValueError,
    lib.STRATA_OUT_OF_MEMORY: OutOfMemoryError,
    lib.STRATA_ABORTED: AbortedError,
}


def failure(status: int, error: Any) -> Exception:
    return _ERRORS.get(status, BackendError)(ffi.string(error.message).decode(errors="replace"))


def call(function: Any, *arguments: Any) -> None:
    """Call a function whose last argument is the error, and raise what its status means."""
    error = ffi.new("strata_error*")
    if status := function(*arguments, error):
        raise failure(status, error)


def new(struct: str, **fields: Any) -> Any:
    """A struct that begins with its size. Whatever its fields point to must be kept alive by the caller."""
    return ffi.new(f"{struct}*", {"size": ffi.sizeof(struct), **fields})


def encode(format_id: int, values: NDArray[np.float32], out: NDArray[np.uint8]) -> None:
    call(
        lib.strata_quantize, format_id, ffi.from_buffer("float[]", values), values.size, ffi.from_buffer(out)
    )


def decode(format_id: int, blocks: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
    call(lib.strata_dequantize, format_id, ffi.from_buffer(blocks), out.size, ffi.from_buffer("float[]", out))
