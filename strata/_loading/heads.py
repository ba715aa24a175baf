"""Gives a model the MTP head that `mtp=` asks for, in whichever dialect that was published."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._binding.blocks import dequantize
from strata._errors import ModelFileError
from strata._gguf import Pack, Tensor, open_pack
from strata._hub.names import HubName, parse_source
from strata._loading.cache import Callback
from strata._loading.head_lookup import (
    FLASH_NEXT,
    WITH_HEADS,
    convert_head,
    head_advice,
    heads_beside,
    resolve_head,
)
from strata.architectures import _describe

logger = logging.getLogger("strata")

HeadSource: TypeAlias = Path | HubName | Literal["auto"] | None

_ROWS_COMPARED = 64  # of the embeddings: enough that unrelated ones cannot agree by chance
# Quantization and fine-tuning leave the cosine near 1, and another training run leaves it near 0.
_LEAST_COSINE = 0.5


def parse_mtp(mtp: str | os.PathLike[str] | None) -> HeadSource:
    if not isinstance(mtp, str | os.PathLike | None):
        raise TypeError(f'mtp must be "auto", a path, a hub name or None, not {mtp!r}')
    if mtp is None:
        return None
    return "auto" if mtp == "auto" else parse_source(mtp)


def with_head(
    model: Pack, source: HeadSource, progress: Callback | None = None, hollow: Path | None = None
) -> Pack:
    bare = replace(model, head={})
    report = progress or (lambda _: None)
    architecture = model.architecture
    if source is None or (source == "auto" and architecture not in WITH_HEADS):
        return bare
    if source == "auto" and model.head:
        return model
    _describe(bare, "f16")  # so that a fault of the model's is not blamed on a head
    if architecture not in WITH_HEADS:
        raise ModelFileError(
            f"{model.paths[0]}: it cannot take an MTP head: {head_advice(str(architecture))}"
        )
    if source != "auto":
        return _joined(bare, resolve_head(source, bare, report, hollow), report)
    for path in heads_beside(model):
        try:
            return _joined(bare, path, report)
        except ModelFileError as error:
            logger.warning("an MTP head is skipped: %s", error)
    return bare


def _joined(model: Pack, path: Path, progress: Callback) -> Pack:
    sidecar = open_pack(path)
    if sidecar.architecture == f"{FLASH_NEXT}-mtp":
        sidecar = _from_checkpoint_names(sidecar, model, progress)
    # Older sidecars give the head's mixer the name that a model gives its own.
    mixer = {
        name.replace("output_hc_", "nextn.hc_head_"): tensor
        for name, tensor in sidecar.tensors.items()
        if name.startswith("output_hc_") and sidecar.is_sidecar
    }
    if norm := sidecar.head.get("nextn.shared_head_norm.weight"):
        mixer.setdefault("nextn.hc_head_norm.weight", norm)
    joined = replace(model, paths=model.paths + sidecar.paths, head=mixer | sidecar.head)
    try:
        if not (cause := _mismatch(sidecar, model)):
            _describe(joined, "f16")  # checks every shape
            return joined
    except ModelFileError as error:
        cause = str(error).removeprefix(f"{model.paths[0]}: ")
    raise ModelFileError(f"{path}: not an MTP head for {model.paths[0].name}: {cause}")


def _from_checkpoint_names(sidecar: Pack, model: Pack, progress: Callback) -> Pack:
    """Only the dense weights are converted. The experts are most of the bytes, and run as they are."""
    dense = open_pack(convert_head(sidecar.paths[0], [*sidecar.paths], model, progress))
    experts = {
        f"ffn_{part}_exps.weight": tensor
        for part in ("gate_up", "down")
        if (tensor := sidecar.tensors.get(f"mtp.layers.0.mlp.experts.{part}_proj"))
    }
    return replace(dense, paths=dense.paths + sidecar.paths, head=dense.head | experts)


def _mismatch(sidecar: Pack, model: Pack) -> str | None:
    """What shows that a head was made for another model, besides its shapes."""
    if not sidecar.head:
        return "it holds none"
    if sidecar.architecture != model.architecture:
        return f"its architecture is {sidecar.architecture!r}"
    layers = _describe(model, "f16")[0].layers
    if f"blk.{layers}.nextn.eh_proj.weight" not in sidecar.tensors:
        return f"it does not follow a trunk of {layers} layers"
    tokens = sidecar.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens != model.metadata.get("tokenizer.ggml.tokens"):
        return "it has another vocabulary"
    if theirs := sidecar.tensors.get("token_embd.weight"):
        ours = model.tensors["token_embd.weight"]
        if theirs.shape != ours.shape or not _alike(_first_rows(theirs), _first_rows(ours)):
            return "its embeddings are another model's"
    return None


def _first_rows(matrix: Tensor) -> NDArray[np.float32]:
    rows = replace(matrix, shape=(min(_ROWS_COMPARED, matrix.shape[0]), matrix.shape[-1]))
    return dequantize(rows.read(), matrix.format.name).ravel()


def _alike(a: NDArray[np.float32], b: NDArray[np.float32]) -> bool:
    return bool(a @ b >= _LEAST_COSINE * np.linalg.norm(a) * np.linalg.norm(b))
