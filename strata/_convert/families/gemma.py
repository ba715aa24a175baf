"""Gemma 3 and Gemma 4."""

from typing import Any, ClassVar

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors
from strata._convert.families.decoder import Decoder
from strata._convert.settings import Settings
from strata._convert.weight import Weight

# transformers' own, which the published configs leave out.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
}
_LAYERS_OF_27B = 62
_NEVER_TURNS = 1e30  # as the divisor of a pair's rate


class Gemma3(Decoder):
    architecture = "gemma3"
    activation = "gelu_pytorch_tanh"
    default_rope_base = 1e6
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear")
    usually_tied = True
    norms_heads = True

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        for part in (
            "vision_tower.",
            "multi_modal_projector.",
            "audio_tower.",
            ".embed_vision.",
            ".embed_audio.",
        ):
            checkpoint.discard(part)
        checkpoint.remove_prefix("language_model.")
        by_kind = config.section("rope_parameters")
        local = Settings(config.path, {"local": by_kind.get("sliding_attention")}).section("local")
        local.require(rope_type="default")
        self.local_base = local.number("rope_theta", config.number("rope_local_base_freq", 10000))
        values = _DEFAULTS | dict(config.values) | {"rope_parameters": by_kind.get("full_attention")}
        super().__init__(Settings(config.path, values), checkpoint)
        config.require(attn_logit_softcapping=None, attention_bias=False)
        if config.get("use_bidirectional_attention") in (True, "all"):
            raise config.error("bidirectional attention cannot be converted")
        self.period = config.count("sliding_window_pattern", 6)

    def check_attention_scale(self) -> None:
        """Readers know it by the number of layers."""
        implied = self.width // self.heads if self.layers == _LAYERS_OF_27B else self.head_width
        if self.config.number("query_pre_attn_scalar", 256) != implied:
            raise self.config.error(f"query_pre_attn_scalar must be {implied} to be converted")

    def metadata(self) -> dict[str, Any]:
        self.check_attention_scale()
        keys = (
            super().metadata() | self.window_metadata(self.period) | {"rope.freq_base_swa": self.local_base}
        )
        if self.rope_type == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope.number("factor")}
        if self.config.get("final_logit_softcapping"):
            keys["final_logit_softcapping"] = self.config.number("final_logit_softcapping")
        return keys

    def norm(self, source: str, width: int) -> Weight:
        return super().norm(source, width).map(lambda values: values + np.float32(1))

    def layer(self, source: str, index: int) -> Tensors:
        yield "attn_norm.weight", self.norm(f"{source}.input_layernorm", self.width)
        yield from self.token_mixer(source, index)
        yield "post_attention_norm.weight", self.norm(f"{source}.post_attention_layernorm", self.width)
        yield "ffn_norm.weight", self.norm(f"{source}.pre_feedforward_layernorm", self.width)
        yield from self.feed_forward(f"{source}.mlp", index)
        yield "post_ffw_norm.weight", self.norm(f"{source}.post_feedforward_layernorm", self.width)


class Gemma4(Gemma3):
    architecture = "gemma4"
    rope_types = ("proportional",)

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.slides = self.sliding_layers(self.period)
        self.keys_are_values = bool(config.get("attention_k_eq_v"))
        self.shared = self.count("num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
        has_inputs = config.get("hidden_size_per_layer_input", 256)
        self.input_width = self.count("hidden_size_per_layer_input", 256) if has_inputs else 0
        # Newer configs give these for each layer without a window.
        is_listed = bool(config.get("per_layer_config"))
        listed = config.section("per_layer_config")
        own = listed.section(next((key for key in listed.values if key.isdigit()), "none"))
        self.global_width = own.count("head_dim") if is_listed else self.count("global_head_dim", 512)
        self.global_heads = own.count("num_key_value_heads", self.kv_heads)
        if not is_listed and self.keys_are_values:
            self.global_heads = self.count("num_global_key_value_heads", self.kv_heads)

    def check_attention_scale(self) -> None:
        """It is always 1."""

    def inner_width(self, index: int) -> int:
        is_double = self.config.get("use_double_wide_mlp") and index >= self.layers - self.shared
        return self.count("intermediate_size") * (2 if is_double else 1)

    def metadata(self) -> dict[str, Any]:
        keys = super().metadata() | {
            "attention.shared_kv_layers": self.shared,
            "embedding_length_per_layer_input": self.input_width,
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: self.global_width, f"{key}_swa": self.head_width}
        if self.global_heads != self.kv_heads:
            heads = np.where(self.slides, self.kv_heads, self.global_heads)
            keys["attention.head_count_kv"] = heads.astype(np.int32)
        if self.config.get("use_double_wide_mlp"):
            keys["feed_forward_length"] = np.array([*map(self.inner_width, range(self.layers))], np.int32)
        if self.config.get("enable_moe_block"):
            keys["expert_count"] = self.count("num_experts")
            keys["expert_used_count"] = self.count("top_k_experts")
            keys["expert_feed_forward_length"] = self.count("moe_intermediate_size")
        return keys

    def norm(self, source: str, width: int) -> Weight:
        return self.take(f"{source}.weight", width)

    def tensors(self) -> Tensors:
        turning = int(self.global_width * self.rope.number("partial_rotary_factor", 1) / 2)
        divisors = np.where(
            np.arange(self.global_width // 2) < turning, self.rope.number("factor", 1), _NEVER_TURNS
        )
        yield "rope_freqs.weight", Weight.of(divisors.astype(np.float32))
        yield from super().tensors()
        if total := self.layers * self.input_width:
            trunk = self.trunk
            yield (
                "per_layer_token_embd.weight",
                self.take(f"{trunk}.embed_tokens_per_layer.weight", self.vocabulary, total),
            )
            yield (
                "per_layer_model_proj.weight",
                self.take(f"{trunk}.per_layer_model_projection.weight", total, self.width),
            )
            yield (
                "per_layer_proj_norm.weight",
                self.norm(f"{trunk}.per_layer_projection_norm", self.input_width),
            )

    def layer(self, source: str, index: int) -> Tensors:
        yield from super().layer(source, index)
        yield "layer_output_scale.weight", self.take(f"{source}.layer_scalar", 1)
        if self.config.get("enable_moe_block"):
            yield from self.mixture(source)
        if inputs := self.input_width:
            yield "inp_gate.weight", self.take(f"{source}.per_layer_input_gate.weight", inputs, self.width)
            yield "proj.weight", self.take(f"{source}.per_layer_projection.weight", self.width, inputs)
            yield "post_norm.weight", self.norm(f"{source}.post_per_layer_input_norm", self.width)

    def token_mixer(self, source: str, index: int) -> Tensors:
        source = f"{source}.self_attn"
        slides = self.slides[index]
        head = self.head_width if slides else self.global_width
        keys = head * (self.kv_heads if slides else self.global_heads)
        yield "attn_q.weight", self.take(f"{source}.q_proj.weight", self.heads * head, self.width)
        yield "attn_q_norm.weight", self.norm(f"{source}.q_norm", head)
        yield "attn_output.weight", self.take(f"{source}.o_proj.weight", self.width, self.heads * head)
        # A layer that shares another's keys and values may still have its own, which go unused.
        if index < self.layers - self.shared or f"{source}.k_proj.weight" in self.checkpoint:
            yield "attn_k.weight", self.take(f"{source}.k_proj.weight", keys, self.width)
            yield "attn_k_norm.weight", self.norm(f"{source}.k_norm", head)
            if slides or not self.keys_are_values:
                yield "attn_v.weight", self.take(f"{source}.v_proj.weight", keys, self.width)

    def feed_forward(self, source: str, index: int) -> Tensors:
        return self.swiglu(source, self.inner_width(index))

    def mixture(self, source: str) -> Tensors:
        count = self.count("num_experts")
        inner = self.count("moe_intermediate_size")
        width = self.width
        yield "ffn_gate_inp.weight", self.take(f"{source}.router.proj.weight", count, width)
        yield "ffn_gate_inp.scale", self.take(f"{source}.router.scale", width)
        yield "ffn_gate_up_exps.weight", self.take(f"{source}.experts.gate_up_proj", count, 2 * inner, width)
        yield "ffn_down_exps.weight", self.take(f"{source}.experts.down_proj", count, width, inner)
        yield "ffn_down_exps.scale", self.take(f"{source}.router.per_expert_scale", count)
        yield "pre_ffw_norm_2.weight", self.norm(f"{source}.pre_feedforward_layernorm_2", width)
        for part in (1, 2):
            yield (
                f"post_ffw_norm_{part}.weight",
                self.norm(f"{source}.post_feedforward_layernorm_{part}", width),
            )
