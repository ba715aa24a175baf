"""GLM-4.5 to GLM-5.2, and DeepSeek V3. The MTP head is the layer after the last."""

from typing import Any

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors
from strata._convert.families.decoder import Decoder, MtpNames
from strata._convert.settings import Settings

_SIGMOID = 2  # as `expert_gating_func` names it
_EXPERT_COUNTS = {
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_LATENT_COUNTS = {
    "rope.dimension_count": "qk_rope_head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
}
_INDEXER_COUNTS = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}


class Glm4Moe(Decoder):
    architecture = "glm4moe"
    feed_forward_norm = "post_attention_norm"

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(scoring_func="sigmoid")
        self.has_biases = bool(config.get("attention_bias"))
        self.norms_heads = bool(config.get("use_qk_norm"))
        self.head = f"{self.trunk}.layers.{self.layers}"
        self.mtp = MtpNames(
            token_norm=f"{self.head}.enorm",
            hidden_norm=f"{self.head}.hnorm",
            projection=f"{self.head}.eh_proj",
            layer=self.head,
            output=f"{self.head}.shared_head.norm",
        )
        self.dense_layers = self.count("first_k_dense_replace") if config.get("first_k_dense_replace") else 0

    def metadata(self) -> dict[str, Any]:
        return {
            **super().metadata(),
            **self.copied(_EXPERT_COUNTS),
            "rope.dimension_count": int(self.head_width * self.rope.number("partial_rotary_factor", 0.5)),
            "leading_dense_block_count": self.dense_layers,
            "expert_gating_func": _SIGMOID,
            "expert_group_count": self.count("n_group", 1),
            "expert_group_used_count": self.count("topk_group", 1),
            "expert_weights_norm": True,
            "expert_weights_scale": self.config.number("routed_scaling_factor", 1),
        }

    def feed_forward(self, source: str, index: int) -> Tensors:
        if index < self.dense_layers:
            yield from super().feed_forward(source, index)
            return
        experts = self.count("n_routed_experts")
        shared = self.count("n_shared_experts")
        yield from self.experts(source, experts)
        yield "exp_probs_b.bias", self.take(f"{source}.gate.e_score_correction_bias", experts)
        yield from self.swiglu(
            f"{source}.shared_experts", shared * self.count("moe_intermediate_size"), "_shexp"
        )

    def mtp_head(self) -> Tensors:
        for copy in ("embed_tokens", "shared_head.head"):  # of the trunk's
            self.checkpoint.discard(f"{self.head}.{copy}.")
        return super().mtp_head()


class Deepseek2(Glm4Moe):
    architecture = "deepseek2"
    feed_forward_norm = "ffn_norm"

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(rope_interleave=True)
        self.latent = self.count("kv_lora_rank")
        self.turned = self.count("qk_rope_head_dim")
        self.plain = self.count("qk_nope_head_dim")

    def mscale_metadata(self) -> dict[str, Any]:
        """GGUF has one key for the two."""
        mscale = self.rope.number("mscale_all_dim")
        if self.rope.get("mscale") != mscale:
            raise self.config.error("mscale must equal mscale_all_dim to be converted")
        return {"yarn_log_multiplier": 0.1 * mscale}

    def metadata(self) -> dict[str, Any]:
        return {
            **super().metadata(),
            **self.copied(_LATENT_COUNTS),
            "vocab_size": self.vocabulary,
            "attention.head_count_kv": 1,
            "attention.key_length": self.latent + self.turned,
            "attention.key_length_mla": self.plain + self.turned,
        }

    def attention(self, source: str) -> Tensors:
        heads = self.heads
        width = self.width
        latent = self.latent
        plain = self.plain
        rank = self.count("q_lora_rank")
        values = self.count("v_head_dim")
        yield "attn_q_a.weight", self.take(f"{source}.q_a_proj.weight", rank, width)
        yield "attn_q_a_norm.weight", self.norm(f"{source}.q_a_layernorm", rank)
        yield "attn_q_b.weight", self.take(f"{source}.q_b_proj.weight", heads * (plain + self.turned), rank)
        yield (
            "attn_kv_a_mqa.weight",
            self.take(f"{source}.kv_a_proj_with_mqa.weight", latent + self.turned, width),
        )
        yield "attn_kv_a_norm.weight", self.norm(f"{source}.kv_a_layernorm", latent)
        expand = self.take(f"{source}.kv_b_proj.weight", heads * (plain + values), latent)
        to_keys, to_values = expand.reshape(heads, plain + values, latent).split(plain)
        yield "attn_k_b.weight", to_keys.transposed()
        yield "attn_v_b.weight", to_values
        yield "attn_output.weight", self.take(f"{source}.o_proj.weight", width, heads * values)


class GlmDsa(Deepseek2):
    architecture = "glm-dsa"

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(indexer_rope_interleave=True)
        self.indexes = self.indexed_layers()

    def indexed_layers(self) -> list[bool]:
        """Which layers have an indexer. transformers reads any of three spellings."""
        match self.config.get("indexer_types", self.config.get("index_topk_pattern")):
            case None:
                period = self.count("index_topk_freq", 1)
                offset = self.count("index_skip_topk_offset", 2)
                return [max(i - offset + 1, 0) % period == 0 for i in range(self.layers)]
            case (str() | list()) as kinds if len(kinds) == self.layers and all(
                kind in ("full", "shared", "F", "S") for kind in kinds
            ):
                return [kind in ("full", "F") for kind in kinds]
        raise self.config.error("indexer_types should give 'full' or 'shared' for each layer")

    def metadata(self) -> dict[str, Any]:
        return {
            **super().metadata(),
            **self.copied(_INDEXER_COUNTS),
            "attention.indexer.types": np.array(self.indexes),
        }

    def token_mixer(self, source: str, index: int) -> Tensors:
        yield from self.attention(f"{source}.self_attn")
        indexer = f"{source}.self_attn.indexer"
        is_head = index == self.layers
        has_indexer = f"{indexer}.wk.weight" in self.checkpoint if is_head else self.indexes[index]
        if has_indexer:
            yield from self.indexer(indexer)
        self.checkpoint.discard(f"{indexer}.")

    def indexer(self, source: str) -> Tensors:
        heads = self.count("index_n_heads")
        head = self.count("index_head_dim")
        yield (
            "indexer.attn_q_b.weight",
            self.take(f"{source}.wq_b.weight", heads * head, self.count("q_lora_rank")),
        )
        yield "indexer.attn_k.weight", self.take(f"{source}.wk.weight", head, self.width)
        for part in ("weight", "bias"):
            yield f"indexer.k_norm.{part}", self.take(f"{source}.k_norm.{part}", head)
        yield "indexer.proj.weight", self.take(f"{source}.weights_proj.weight", heads, self.width)
