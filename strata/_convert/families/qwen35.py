"""The hybrids of Gated DeltaNet and attention: Qwen3-Next, Qwen3.5 and Qwen3.6, with their MTP heads."""

from typing import Any, ClassVar

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors
from strata._convert.families.decoder import MtpNames
from strata._convert.families.qwen import Qwen3
from strata._convert.settings import Settings
from strata._convert.weight import Indices, Weight, join_rows, transposed_order

DELTA_COUNTS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
EXPERT_COUNTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_IS_RECURRENT = {"linear_attention": True, "full_attention": False, "indexed_attention": False}


class Qwen35(Qwen3):
    architecture = "qwen35"
    feed_forward_norm = "post_attention_norm"
    gated_queries = True
    mtp = MtpNames()
    stacks_projections: ClassVar[bool] = True  # for the families in which llama.cpp does
    default_rotary_share: ClassVar[float] = 0.25
    output_gates: ClassVar[tuple[str | None, ...]] = ("silu", "swish", None)

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.delta_width = self.count("linear_key_head_dim")
        self.delta_heads = self.count("linear_num_value_heads")
        self.key_heads = self.count("linear_num_key_heads")
        self.qk = 2 * self.key_heads * self.delta_width
        self.v = self.delta_heads * self.delta_width
        config.require(linear_value_head_dim=self.delta_width)
        if self.delta_heads % self.key_heads:
            raise config.error(f"{self.delta_heads} value heads cannot share {self.key_heads} key heads")
        if config.get("output_gate_type") not in self.output_gates:
            raise config.error(f"only the output_gate_type {self.output_gates[0]!r} can be converted")
        self.interval = self.count("full_attention_interval", 4)
        match config.get("layer_types"):
            case None:
                self.recurrent = [(layer + 1) % self.interval != 0 for layer in range(self.layers)]
            case [*kinds] if len(kinds) == self.layers and all(str(kind) in _IS_RECURRENT for kind in kinds):
                self.recurrent = [_IS_RECURRENT[kind] for kind in kinds]
            case _:
                raise config.error(f"layer_types should give one of {list(_IS_RECURRENT)} for each layer")

    def metadata(self) -> dict[str, Any]:
        share = self.rope.number("partial_rotary_factor", self.default_rotary_share)
        recurrent = [*self.recurrent, False] if self.has_mtp else self.recurrent
        return {
            **super().metadata(),
            **self.copied(DELTA_COUNTS),
            **self.rope_sections(),
            "full_attention_interval": self.interval,
            "attention.recurrent_layers": np.array(recurrent),
            "rope.dimension_count": int(self.head_width * share),
            "ssm.inner_size": self.v,
        }

    def rope_sections(self) -> dict[str, Any]:
        match self.rope.get("mrope_section", [11, 11, 10]):
            case [int(time), int(height), int(width)]:
                return {"rope.dimension_sections": np.array([time, height, width, 0], np.int32)}
        raise self.config.error("mrope_section should be three integers")

    def norm(self, source: str, width: int) -> Weight:
        """The checkpoint's norms multiply by 1 + w, and GGUF's by w."""
        return super().norm(source, width).map(lambda weights: weights + np.float32(1))

    def convolution(self, source: str, channels: int, taps: int) -> Weight:
        return self.take(f"{source}.conv1d.weight", channels, 1, taps).reshape(channels, taps)

    def token_mixer(self, source: str, index: int) -> Tensors:
        if index < self.layers and self.recurrent[index]:
            return self.gated_delta(f"{source}.linear_attn")
        return super().token_mixer(source, index)

    def value_order(self, run: int) -> Indices:
        """The value heads of one key head are neighbours in the checkpoint, and `key_heads` apart in GGUF."""
        return transposed_order(self.key_heads, self.delta_heads // self.key_heads, run)

    def channel_order(self) -> Indices:
        return np.concatenate([np.arange(self.qk), self.qk + self.value_order(self.delta_width)])

    def delta_inputs(self, source: str) -> Tensors:
        by_head = self.value_order(1)
        by_value = self.value_order(self.delta_width)
        qkv = self.take(f"{source}.in_proj_qkv.weight", self.qk + self.v, self.width)
        gate = self.take(f"{source}.in_proj_z.weight", self.v, self.width).reorder_rows(by_value)
        beta = self.take(f"{source}.in_proj_b.weight", self.delta_heads, self.width).reorder_rows(by_head)
        alpha = self.take(f"{source}.in_proj_a.weight", self.delta_heads, self.width).reorder_rows(by_head)
        yield from self.stacked(
            "attn_qkv_gate", attn_qkv=qkv.reorder_rows(self.channel_order()), attn_gate=gate
        )
        yield from self.stacked("ssm_beta_alpha", ssm_beta=beta, ssm_alpha=alpha)

    def stacked(self, joined: str, **parts: Weight) -> Tensors:
        """Projections of one input."""
        weights = {joined: join_rows(*parts.values())} if self.stacks_projections else parts
        return ((f"{name}.weight", weight) for name, weight in weights.items())

    def gated_delta(self, source: str) -> Tensors:
        heads = self.delta_heads
        by_head = self.value_order(1)
        by_value = self.value_order(self.delta_width)
        yield from self.delta_inputs(source)
        convolution = self.convolution(source, self.qk + self.v, self.count("linear_conv_kernel_dim"))
        yield "ssm_conv1d.weight", convolution.reorder_rows(self.channel_order())
        decay = self.take(f"{source}.A_log", heads).map(lambda logarithm: -np.exp(logarithm))
        yield "ssm_a", decay.reorder_columns(by_head)
        yield "ssm_dt.bias", self.take(f"{source}.dt_bias", heads).reorder_columns(by_head)
        yield "ssm_norm.weight", self.take(f"{source}.norm.weight", self.delta_width)  # the one without the 1
        yield (
            "ssm_out.weight",
            self.take(f"{source}.out_proj.weight", self.width, self.v).reorder_columns(by_value),
        )


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    stacks_projections = False

    def metadata(self) -> dict[str, Any]:
        self.config.require(mlp_only_layers=[], decoder_sparse_step=1)
        return super().metadata() | self.copied(EXPERT_COUNTS)

    def feed_forward(self, source: str, index: int) -> Tensors:
        yield from self.experts(source, self.count("num_experts"))
        yield "ffn_gate_inp_shexp.weight", self.take(f"{source}.shared_expert_gate.weight", 1, self.width)
        yield from self.swiglu(
            f"{source}.shared_expert", self.count("shared_expert_intermediate_size"), "_shexp"
        )


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"

    def rope_sections(self) -> dict[str, Any]:
        return {}

    def value_order(self, run: int) -> Indices:
        return np.arange(self.delta_heads * run)

    def delta_inputs(self, source: str) -> Tensors:
        """The checkpoint has each key head's query, key, values and output gates together."""
        fused = self.take(f"{source}.in_proj_qkvz.weight", self.qk + 2 * self.v, self.width)
        ends = np.cumsum([self.delta_width, self.delta_width, self.v // self.key_heads])
        order = np.concatenate(np.hsplit(np.arange(fused.rows).reshape(self.key_heads, -1), ends), axis=None)
        qkv, gate = fused.reorder_rows(order).split(self.qk + self.v)
        yield "attn_qkv.weight", qkv
        yield "attn_gate.weight", gate
        yield "ssm_ba.weight", self.take(f"{source}.in_proj_ba.weight", 2 * self.delta_heads, self.width)
