"""Llama, Mistral and Mixtral, which GGUF stores alike."""

from typing import Any, ClassVar

import numpy as np

from strata._convert.families.base import Family, Tensors, prefixed
from strata._convert.settings import LARGEST_COUNT
from strata._convert.weight import Floats, Weight, transposed_order


class Llama(Family):
    architecture = "llama"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")

    def metadata(self) -> dict[str, Any]:
        self.rope.require(partial_rotary_factor=1)
        keys = super().metadata()
        return keys | {
            # This architecture has no sliding window in GGUF. Within one window, none is needed.
            "context_length": min(keys["context_length"], self.config.count("sliding_window", LARGEST_COUNT)),
            "vocab_size": self.vocabulary,
            "feed_forward_length": self.config.count("intermediate_size"),
            "rope.dimension_count": self.head_width,
        }

    def tensors(self) -> Tensors:
        self.checkpoint.discard(".rotary_emb.inv_freq")  # a cache that old checkpoints saved
        yield from self.embeddings("model")
        if self.rope_type in ("linear", "llama3"):
            yield "rope_freqs.weight", Weight.of(self.rope_divisors())
        for layer in range(self.layers):
            yield from prefixed(f"blk.{layer}.", self.layer(f"model.layers.{layer}"))
        yield "output_norm.weight", self.take("model.norm.weight", self.width)

    def layer(self, source: str) -> Tensors:
        attention = f"{source}.self_attn"
        width = self.width
        head = self.head_width
        yield "attn_norm.weight", self.take(f"{source}.input_layernorm.weight", width)
        yield "attn_q.weight", self.rotary_projection(f"{attention}.q_proj.weight", self.heads)
        yield "attn_k.weight", self.rotary_projection(f"{attention}.k_proj.weight", self.kv_heads)
        yield "attn_v.weight", self.take(f"{attention}.v_proj.weight", self.kv_heads * head, width)
        yield "attn_output.weight", self.take(f"{attention}.o_proj.weight", width, self.heads * head)
        yield "ffn_norm.weight", self.take(f"{source}.post_attention_layernorm.weight", width)
        yield from self.feed_forward(source, self.config.count("intermediate_size"))

    def feed_forward(self, source: str, inner: int) -> Tensors:
        return self.swiglu(f"{source}.mlp", inner)

    def rotary_projection(self, name: str, heads: int) -> Weight:
        """transformers rotates element i with i + half a head; GGUF has the two side by side."""
        if self.head_width % 2:
            raise self.config.error(f"RoPE needs heads of even width, not {self.head_width}")
        weight = self.take(name, heads * self.head_width, self.width)
        starts = np.arange(heads)[:, None] * self.head_width
        return weight.reorder_rows((starts + transposed_order(2, self.head_width // 2)).ravel())

    def rope_divisors(self) -> Floats:
        """Linear scaling slows every frequency. Llama 3 slows the low ones, and blends into the high."""
        factor = self.rope.number("factor")
        if self.rope_type == "linear":
            return np.full(self.head_width // 2, factor, np.float32)
        frequencies = self.rope_base ** -(np.arange(0, self.head_width, 2) / self.head_width)
        turns = frequencies * self.rope.count("original_max_position_embeddings") / (2 * np.pi)
        blend = self.rope.number("low_freq_factor"), self.rope.number("high_freq_factor")
        return np.asarray(1 / np.interp(turns, blend, (1 / factor, 1)), np.float32)


class Mixtral(Llama):
    default_rope_base = 1e6

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "expert_count": self.config.count("num_local_experts"),
            "expert_used_count": self.config.count("num_experts_per_tok"),
        }

    def feed_forward(self, source: str, inner: int) -> Tensors:
        moe = f"{source}.block_sparse_moe"
        experts = self.config.count("num_local_experts")
        yield "ffn_gate_inp.weight", self.take(f"{moe}.gate.weight", experts, self.width)
        yield from self.separate_experts(f"{moe}.experts", ("w1", "w3", "w2"), experts, inner)


class Idefics3(Llama):
    """SmolVLM's text model."""

    def tensors(self) -> Tensors:
        for part in ("model.vision_model.", "model.connector."):
            self.checkpoint.discard(part)
        self.checkpoint.rename_prefix("model.text_model.", "model.")
        return super().tensors()


class Mistral3(Llama):
    architecture = "mistral3"
    usually_tied = True

    def mscale_metadata(self) -> dict[str, Any]:
        rope = self.rope
        if not rope.get("mscale") or not rope.get("mscale_all_dim"):  # transformers then ignores the other
            return {}
        rope.require(mscale=1)
        return {"yarn_log_multiplier": rope.number("mscale_all_dim")}

    def metadata(self) -> dict[str, Any]:
        keys = super().metadata()
        if self.rope.get("llama_4_scaling_beta"):
            keys["attention.temperature_scale"] = self.rope.number("llama_4_scaling_beta")
            keys["rope.scaling.original_context_length"] = self.rope.count("original_max_position_embeddings")
        return keys

    def tensors(self) -> Tensors:
        for part in ("vision_tower.", "multi_modal_projector."):
            self.checkpoint.discard(part)
        self.checkpoint.remove_prefix("language_model.")
        return super().tensors()
