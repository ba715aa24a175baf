"""Granite MoE: Mixtral with four scale factors and fused experts."""

from typing import Any

from strata._convert.families.base import Tensors
from strata._convert.families.llama import Mixtral


class GraniteMoe(Mixtral):
    architecture = "granitemoe"
    rope_types = ("default", "yarn")
    default_rope_base = 10000.0

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "attention.scale": self.config.number("attention_multiplier", 1),
            "embedding_scale": self.config.number("embedding_multiplier", 1),
            "residual_scale": self.config.number("residual_multiplier", 1),
            "logit_scale": self.config.number("logits_scaling", 1),
        }

    def feed_forward(self, source: str, inner: int) -> Tensors:
        moe = f"{source}.block_sparse_moe"
        experts = self.config.count("num_local_experts")
        yield "ffn_gate_inp.weight", self.take(f"{moe}.router.layer.weight", experts, self.width)
        yield from self.fused_experts(
            f"{moe}.input_linear.weight", f"{moe}.output_linear.weight", experts, inner
        )
