"""What every family shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.settings import Settings
from strata._convert.vocabulary import vocabulary_metadata
from strata._convert.weight import Weight, stack
from strata._gguf import Format

Tensors = Iterator[tuple[str, Weight]]


class Family(ABC):
    """Says how a checkpoint's settings and tensors are named and laid out in GGUF.

    Where config.json may leave a setting out, its default here is that of the family in transformers.
    """

    architecture: ClassVar[str]
    rope_types: ClassVar[tuple[str, ...]] = ("default", "yarn")
    activation: ClassVar[str] = "silu"
    usually_tied: ClassVar[bool] = False
    default_rope_base: ClassVar[float] = 10000.0

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        config.require(hidden_act=self.activation, hidden_activation=self.activation)
        self.config = config
        self.checkpoint = checkpoint
        self.take = checkpoint.take
        self.vocabulary = config.count("vocab_size")
        self.layers = config.count("num_hidden_layers")
        self.width = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_width = config.count("head_dim", self.width // self.heads)

        self.rope = config.section("rope_scaling").section("rope_parameters")
        self.rope_base = self.rope.number("rope_theta", self.default_rope_base)
        self.rope_type = self.rope.get("rope_type", self.rope.get("type", "default"))
        if self.rope_type not in self.rope_types:
            raise config.error(f"RoPE scaling of type {self.rope_type!r} cannot be converted")

    def metadata(self) -> dict[str, Any]:
        """The architecture's keys, without its name before them."""
        return {
            "block_count": self.layers,
            "context_length": self.config.count("max_position_embeddings"),
            "embedding_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": self.config.number("rms_norm_eps"),
            "rope.freq_base": self.rope_base,
            **(self.yarn_metadata() if self.rope_type == "yarn" else {}),
        }

    def yarn_metadata(self) -> dict[str, Any]:
        rope = self.rope
        trained = rope.count("original_max_position_embeddings", rope.count("max_position_embeddings"))
        keys: dict[str, Any] = {
            "type": "yarn",
            "factor": rope.number("factor"),
            "original_context_length": trained,
        }
        names = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        keys |= {f"yarn_{key}": rope.number(setting) for setting, key in names.items() if rope.get(setting)}
        if rope.get("truncate") is not None:
            keys["yarn_truncate"] = bool(rope.get("truncate"))
        return {f"rope.scaling.{key}": value for key, value in (keys | self.mscale_metadata()).items()}

    def mscale_metadata(self) -> dict[str, Any]:
        self.rope.require(mscale=None, mscale_all_dim=None)
        return {}

    def sliding_layers(self, period: int) -> list[bool]:
        usual = ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(self.layers)]
        match self.config.get("layer_types", usual):
            case list(kinds) if len(kinds) == self.layers and all(
                kind in ("sliding_attention", "full_attention") for kind in kinds
            ):
                return [kind == "sliding_attention" for kind in kinds]
        raise self.config.error(
            "layer_types should give 'sliding_attention' or 'full_attention' for each layer"
        )

    def window_metadata(self, period: int) -> dict[str, Any]:
        keys: dict[str, Any] = {"attention.sliding_window": self.config.count("sliding_window")}
        return keys | {"attention.sliding_window_pattern": np.array(self.sliding_layers(period))}

    def copied(self, settings: Mapping[str, str]) -> dict[str, Any]:
        """Keys that are plain copies of a setting."""
        return {key: self.config.count(setting) for key, setting in settings.items()}

    def format_for(self, name: str, format: Format) -> Format:
        """That of one tensor, in a file of this format."""
        return format

    def tokenizer_metadata(self) -> dict[str, Any]:
        return vocabulary_metadata(self.config.path.parent, self.vocabulary)

    @abstractmethod
    def tensors(self) -> Tensors:
        """Every tensor, under its GGUF name."""

    def embeddings(self, trunk: str) -> Tensors:
        yield "token_embd.weight", self.take(f"{trunk}.embed_tokens.weight", self.vocabulary, self.width)
        if "lm_head.weight" in self.checkpoint or not self.config.get(
            "tie_word_embeddings", self.usually_tied
        ):
            yield "output.weight", self.take("lm_head.weight", self.vocabulary, self.width)

    def swiglu(self, source: str, inner: int, suffix: str = "") -> Tensors:
        yield f"ffn_gate{suffix}.weight", self.take(f"{source}.gate_proj.weight", inner, self.width)
        yield f"ffn_up{suffix}.weight", self.take(f"{source}.up_proj.weight", inner, self.width)
        yield f"ffn_down{suffix}.weight", self.take(f"{source}.down_proj.weight", self.width, inner)

    def experts(self, source: str, count: int) -> Tensors:
        """A router and its experts, fused or not."""
        experts = f"{source}.experts"
        inner = self.config.count("moe_intermediate_size")
        yield "ffn_gate_inp.weight", self.take(f"{source}.gate.weight", count, self.width)
        if f"{experts}.gate_up_proj" in self.checkpoint:
            yield from self.fused_experts(f"{experts}.gate_up_proj", f"{experts}.down_proj", count, inner)
        else:
            yield from self.separate_experts(experts, ("gate_proj", "up_proj", "down_proj"), count, inner)

    def fused_experts(self, gate_up: str, down: str, count: int, inner: int) -> Tensors:
        """Experts stored as two tensors, in the first of which each has its gate rows, then its up rows."""
        gate, up = self.take(gate_up, count, 2 * inner, self.width).split(inner)
        yield "ffn_gate_exps.weight", gate
        yield "ffn_up_exps.weight", up
        yield "ffn_down_exps.weight", self.take(down, count, self.width, inner)

    def separate_experts(self, source: str, parts: tuple[str, str, str], count: int, inner: int) -> Tensors:
        """Experts stored as three matrices each, whose names `parts` gives as gate, up and down."""
        shapes = (inner, self.width), (inner, self.width), (self.width, inner)
        for role, part, shape in zip(("gate", "up", "down"), parts, shapes, strict=True):
            experts = [self.take(f"{source}.{expert}.{part}.weight", *shape) for expert in range(count)]
            yield f"ffn_{role}_exps.weight", stack(experts)


def biased(checkpoint: Checkpoint, name: str, source: str, *shape: int) -> Tensors:
    """A projection or a norm, and its bias."""
    yield f"{name}.weight", checkpoint.take(f"{source}.weight", *shape)
    yield f"{name}.bias", checkpoint.take(f"{source}.bias", shape[0])


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return ((prefix + name, weight) for name, weight in tensors)
