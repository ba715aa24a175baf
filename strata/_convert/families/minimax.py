"""MiniMax-M2."""

from typing import Any

from strata._convert.families.base import Tensors
from strata._convert.families.decoder import Decoder

_SIGMOID = 2  # as `expert_gating_func` names it
_COUNTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "intermediate_size",
}


class MinimaxM2(Decoder):
    architecture = "minimax-m2"
    default_rope_base = 5e6

    def metadata(self) -> dict[str, Any]:
        self.config.require(scoring_func="sigmoid")
        turned = int(self.head_width * self.rope.number("partial_rotary_factor", 1))
        keys = {"rope.dimension_count": self.count("rotary_dim", turned), "expert_gating_func": _SIGMOID}
        return super().metadata() | self.copied(_COUNTS) | keys

    def attention(self, source: str) -> Tensors:
        yield from super().attention(source)
        yield "attn_q_norm.weight", self.norm(f"{source}.q_norm", self.heads * self.head_width)
        yield "attn_k_norm.weight", self.norm(f"{source}.k_norm", self.kv_heads * self.head_width)

    def feed_forward(self, source: str, index: int) -> Tensors:
        source = source.removesuffix("mlp") + "block_sparse_moe"
        experts = self.count("num_local_experts")
        inner = self.count("intermediate_size")
        yield "ffn_gate_inp.weight", self.take(f"{source}.gate.weight", experts, self.width)
        yield "exp_probs_b.bias", self.take(f"{source}.e_score_correction_bias", experts)
        yield from self.separate_experts(f"{source}.experts", ("w1", "w3", "w2"), experts, inner)
