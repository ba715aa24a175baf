"""One short module for each model family, named as GGUF names it. They are not part of the public API.

A module has one function, `build(file, program)`, which appends the ops from tokens to logits, or for a
model that pools, to the rows that make an embedding or a score.
"""

import importlib
import pkgutil

from strata._binding.program import KvFormat, Program
from strata._errors import ModelFileError
from strata._gguf import Pack
from strata.architectures._file import ModelFile

__all__: list[str] = []


def _names() -> list[str]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return [name.replace("_", "-") for name in modules if not name.startswith("_")]


def _describe(pack: Pack, kv: KvFormat, placeholder: int | None = None) -> tuple[ModelFile, Program]:
    if pack.is_sidecar:
        raise ModelFileError(
            f"{pack.paths[0]}: an MTP head, not a model: open the model, and name this with mtp= or --mtp"
        )
    name = pack.architecture
    if name == "clip":
        raise ModelFileError(
            f"{pack.paths[0]}: a vision tower, not a model: "
            "open the model, and name this with vision= or --vision"
        )
    if name is None or name not in _names():
        raise ModelFileError(
            f"{pack.paths[0]}: unknown architecture {name!r}; strata runs {', '.join(_names())}"
        )
    if any(key.startswith("prism.hadamard.") for key in pack.metadata):
        raise ModelFileError(
            f"{pack.paths[0]}: its weights are rotated (prism.hadamard), which strata does not undo"
        )
    file = ModelFile(pack, name, placeholder)
    epsilon = "attention.layer_norm_epsilon" if name == "bert" else "attention.layer_norm_rms_epsilon"
    program = Program(epsilon=file.number(epsilon), kv=kv)
    importlib.import_module(f"{__name__}.{name.replace('-', '_')}").build(file, program)
    file.check_all_used()
    return file, program
