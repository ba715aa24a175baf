"""Qwen2, Qwen2.5 and Qwen3."""

from typing import Any

from strata._convert.families.base import Tensors
from strata._convert.families.decoder import Decoder


class Qwen2(Decoder):
    architecture = "qwen2"
    has_biases = True


class Qwen3(Decoder):
    architecture = "qwen3"
    norms_heads = True


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"

    def metadata(self) -> dict[str, Any]:
        self.config.require(mlp_only_layers=[], decoder_sparse_step=1)
        if not self.config.get("norm_topk_prob"):  # this family's default is the one that GGUF lacks
            raise self.config.error("norm_topk_prob is not set, and only True can be converted")
        counts = {
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
        }
        return super().metadata() | self.copied(counts) | {"expert_count": self.expert_count()}

    def expert_count(self) -> int:
        return self.count("num_experts", self.config.get("num_local_experts"))

    def feed_forward(self, source: str, index: int) -> Tensors:
        return self.experts(source, self.expert_count())
