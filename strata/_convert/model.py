"""Hugging Face safetensors to GGUF."""

import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from strata._binding.blocks import WRITABLE, find_format
from strata._convert.checkpoint import INDEX, Checkpoint, indexed_files
from strata._convert.families import find_family
from strata._convert.settings import Settings
from strata._convert.tower import has_tower, read_tower
from strata._convert.vocabulary import vocabulary_metadata
from strata._convert.weight import Mxfp4Weight, Weight
from strata._convert.writer import Output, write_gguf
from strata._errors import ModelFileError
from strata._events import Progress
from strata._gguf import FORMATS, Format
from strata._hub.names import HubName, parse_source
from strata._hub.repository import Repository
from strata._support.atomic import claim

# The values of `general.file_type`, which numbers the formats otherwise than tensors do.
_FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "Q4_K": 14, "Q6_K": 18, "IQ4_NL": 25, "BF16": 32, "Q2_0": 41}

# For rows that do not hold whole blocks: a format with smaller blocks that is at least as precise.
_FALLBACKS = {"Q2_0": "IQ4_NL", "Q4_K": "IQ4_NL", "IQ4_NL": "F16", "Q6_K": "Q8_0", "Q8_0": "F16"}
# Routers, convolutions, embeddings of positions and patches, and a reranker's head.
_KEPT_EXACT = re.compile(r"ffn_gate_inp|conv1d|indexer\.proj|position_embd|patch_embd|token_types|^cls\.")
_SMALL_AND_SENSITIVE = re.compile(r"hc_|ssm_(beta|alpha|ba)|attn_[kv]_b|attn_kv_a|indexer\.|\.ple_")


def convert(
    source: str | PathLike[str],
    out: str | PathLike[str],
    *,
    format: str = "Q8_0",
    progress: Callable[[Progress], object] | None = None,
) -> Path:
    """Converts `source`, a folder of safetensors or a hub name such as "org/repo", to the GGUF file `out`.

    `format` is Q8_0, Q6_K, Q4_K, IQ4_NL, Q2_0, F32, F16 or BF16. `out` appears only when it is complete.
    A vision tower goes to a file beside it, whose name has "mmproj-" before that of `out`.
    A model that GGUF could not hold faithfully raises `ModelFileError`.
    """
    layout = find_format(format, WRITABLE)
    out = Path(out)
    report = progress or (lambda _: None)
    origin = parse_source(source)
    if isinstance(origin, HubName) and origin.variant:
        raise ValueError(
            f"name the repository alone, as {str(origin.with_variant(None))!r}, and pass `format`"
        )
    if isinstance(origin, Path) and not origin.is_dir():
        raise ModelFileError(
            f"{origin}: not a folder; name the one that holds config.json and the safetensors"
        )
    if out.is_dir():
        raise ValueError(f"out must name a file, and {out} is a folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with claim(out, private=False) as draft:
        if isinstance(origin, HubName):
            repository = Repository(origin)
            folder = repository.download(download_settings(repository)[1], report)
        else:
            folder = origin
        write_converted(folder, draft.path, origin.name, layout, report)
        if has_tower(folder):
            with claim(out.with_name(f"mmproj-{out.name}"), private=False) as tower:
                write_tower(folder, tower.path, layout, report)
                tower.publish()
        draft.publish()
    return out


def download_settings(repository: Repository) -> tuple[list[str], list[str]]:
    """Fetches and checks the small files that conversion reads. Returns their names, and the weights'."""
    files = repository.files
    if "config.json" not in files or not {"model.safetensors", INDEX} & files.keys():
        raise repository.error("it holds no config.json with safetensors weights")
    small = (
        r"[^/]*\.(json|jinja)|tokenizer\.model|additional_chat_templates/[^/]*\.jinja|\d+_\w+/config\.json"
    )
    settings = [name for name in files if re.fullmatch(small, name)]
    folder = repository.download(settings)
    config = _read_config(folder)
    find_family(config, repository.name)
    vocabulary_metadata(folder, config.count("vocab_size"))
    weights = ["model.safetensors"] if "model.safetensors" in files else indexed_files(folder / INDEX)
    return settings, weights


def write_converted(
    folder: Path, out: Path, name: str, format: Format, progress: Callable[[Progress], object] | None
) -> None:
    """Without `progress`, only the header is written."""
    config = _read_config(folder)
    family_type = find_family(config, name)
    checkpoint = Checkpoint.of_folder(folder)
    family = family_type(config, checkpoint)
    metadata = {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": name,
        "general.file_type": _FILE_TYPES[format.name],
        "general.quantization_version": 2,
        **_sampling_defaults(Settings.read(folder / "generation_config.json", optional=True)),
        **{f"{family.architecture}.{key}": value for key, value in family.metadata().items()},
    }
    weights = dict(family.tensors())
    checkpoint.check_all_taken()
    metadata |= family.tokenizer_metadata()

    head = "output.weight" if "output.weight" in weights else "token_embd.weight"
    outputs = [
        Output(n, weight, format_for(n, weight, family.format_for(n, format), n == head))
        for n, weight in weights.items()
    ]
    write_gguf(out, metadata, outputs, progress)


def write_tower(
    folder: Path, out: Path, format: Format, progress: Callable[[Progress], object] | None
) -> None:
    """A tower is small, and suffers from few bits, so it gets at least eight."""
    format = format if format.block_weights == 1 else FORMATS["Q8_0"]
    metadata, weights = read_tower(folder)
    outputs = [
        Output(name, weight, format_for(name, weight, format, False)) for name, weight in weights.items()
    ]
    write_gguf(out, metadata | {"general.file_type": _FILE_TYPES[format.name]}, outputs, progress)


def _read_config(folder: Path) -> Settings:
    config = Settings.read(folder / "config.json")
    text = config.section("text_config")
    return Settings(config.path, {**text.values, "architectures": config.get("architectures")})


def format_for(name: str, weight: Weight, format: Format, is_head: bool) -> Format:
    if isinstance(weight, Mxfp4Weight):
        return FORMATS["MXFP4"]
    if len(weight.shape) == 1 or name.endswith(".bias") or _KEPT_EXACT.search(name):
        return FORMATS["F32"]
    if format.block_weights > 1 and format.name != "Q8_0":
        if _SMALL_AND_SENSITIVE.search(name):
            format = FORMATS["Q8_0"]
        elif is_head:
            format = FORMATS["Q6_K"]
    while weight.shape[-1] % format.block_weights:
        format = FORMATS[_FALLBACKS[format.name]]
    return format


def _sampling_defaults(generation: Settings) -> dict[str, Any]:
    names = {
        "temperature": "temp",
        "top_p": "top_p",
        "min_p": "min_p",
        "repetition_penalty": "penalty_repeat",
    }
    keys: dict[str, Any] = {}
    for setting, key in (names | {"top_k": "top_k"}).items():
        if (value := generation.get(setting)) is None:
            continue
        if type(value) not in (int, float) or not abs(value) < 1 << 31:  # it must fit GGUF's 32 bits
            raise generation.error(f"{setting} should be a number, not {value!r}")
        keys[f"general.sampling.{key}"] = np.int32(value) if setting == "top_k" else float(value)
    return keys
