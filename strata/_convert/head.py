"""An MTP head under its Hugging Face names, to a sidecar GGUF. The model that it serves gives the shapes."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from strata._convert.checkpoint import INDEX, Checkpoint, indexed_files
from strata._convert.families.base import Tensors
from strata._convert.families.qwen4exp import COUNTS, Qwen4Exp
from strata._convert.model import format_for
from strata._convert.settings import Settings
from strata._convert.writer import Output, write_gguf
from strata._events import Progress
from strata._gguf import FORMATS, Pack
from strata.architectures._file import ModelFile

_SETTINGS = COUNTS | {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
}


class _WithoutExperts(Qwen4Exp):
    def fused_experts(self, gate_up: str, down: str, count: int, inner: int) -> Tensors:
        self.checkpoint.discard(".experts.")
        yield from ()


def head_files(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Which of a folder's files may hold the head's tensors."""
    if INDEX in names:
        return indexed_files(fetch(INDEX), "mtp.")
    return [name for name in names if name.endswith(".safetensors") and "/" not in name]


def head_settings(model: Pack) -> Settings:
    """As much of the model's config.json as the head needs."""
    file = ModelFile(model, Qwen4Exp.architecture)
    values = {setting: file.size(key) for key, setting in _SETTINGS.items()}
    values |= {"num_hidden_layers": file.layers, "vocab_size": file.weight("token_embd", None, None).rows}
    return Settings(model.paths[0], {**values, "output_gate_type": "sigmoid"})


def write_head(
    sources: Sequence[Path], model: Pack, out: Path, progress: Callable[[Progress], object] | None
) -> None:
    """`sources` are safetensors, or one GGUF, whose experts are quantized already and so are left there."""
    checkpoint = Checkpoint.of_files(sources, "mtp.")
    family_type = _WithoutExperts if sources[0].suffix == ".gguf" else Qwen4Exp
    family = family_type(head_settings(model), checkpoint)
    weights = dict(family.mtp_head())
    checkpoint.check_all_taken()
    outputs = [
        Output(n, weight, format_for(n, weight, FORMATS["Q8_0"], False)) for n, weight in weights.items()
    ]
    write_gguf(out, {"general.architecture": family.architecture}, outputs, progress)
