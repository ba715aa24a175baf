"""What sentence-transformers' files say of a checkpoint: how its rows become one embedding."""

import json
from pathlib import Path
from typing import Any

from strata._convert.settings import Settings, read_bytes
from strata._errors import ModelFileError
from strata.architectures._file import Pooling

_MODES = {"mean": Pooling.MEAN, "cls": Pooling.FIRST, "lasttoken": Pooling.LAST}
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")


def modules_of(folder: Path) -> dict[str, Path]:
    """The folder of each stage, by the name of its class. Empty if sentence-transformers did not save it."""
    path = folder / "modules.json"
    if not path.exists():
        return {}
    try:
        modules = {
            each["type"].rpartition(".")[2]: folder / each["path"] for each in json.loads(read_bytes(path))
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelFileError(f"{path}: it should list modules, each with a type and a path") from None
    if unknown := [name for name in modules if name not in _KNOWN_MODULES]:
        raise ModelFileError(f"{path}: the module {unknown[0]} cannot be converted")
    return modules


def pooling_metadata(folder: Path) -> dict[str, Any]:
    """The architecture's keys. GGUF has none for the last two, so llama.cpp passes over them."""
    modules = modules_of(folder)
    if "Pooling" not in modules:
        return {}
    keys: dict[str, Any] = {
        "pooling_type": int(_mode(Settings.read(modules["Pooling"] / "config.json"))),
        "pooling_normalize": "Normalize" in modules,
    }
    settings = Settings.read(folder / "sentence_bert_config.json", optional=True)
    settings.require(do_lower_case=False)
    if settings.get("max_seq_length"):
        keys["pooling_max_length"] = settings.count("max_seq_length")
    return keys


def _mode(settings: Settings) -> Pooling:
    flags = [key.removeprefix("pooling_mode_") for key, value in settings.values.items() if value is True]
    older = [_OLDER_NAMES.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in settings.values]
    match settings.get("pooling_mode", older):
        case str(mode) | [str(mode)] if mode in _MODES:
            return _MODES[mode]
        case other:
            raise settings.error(f"pooling by {other} cannot be converted; {', '.join(_MODES)} can")
