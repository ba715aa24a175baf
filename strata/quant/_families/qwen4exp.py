"""Qwen3.8-Flash-Next: the text model and its MTP head. Projections of one input are stacked into one."""

from typing import Any

import numpy as np

from strata.quant._checkpoint import Checkpoint
from strata.quant._families.base import Family, Tensors, prefixed
from strata.quant._settings import Settings
from strata.quant._weight import Weight, join_columns, join_rows, transposed_order

# The keys that are plain copies of a setting.
COUNTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}
_IS_RECURRENT = {"linear_attention": True, "full_attention": False, "indexed_attention": False}


class Qwen4Exp(Family):
    architecture = "qwen4exp"

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.count = config.count
        config.require(norm_topk_prob=True, linear_value_head_dim=self.count("linear_key_head_dim"))
        if config.get("output_gate_type") != "sigmoid":
            raise config.error("only the output_gate_type 'sigmoid' can be converted")
        multimodal = "model.language_model.embed_tokens.weight" in checkpoint
        self.trunk = "model.language_model" if multimodal else "model"
        self.has_mtp = "mtp.fc_hidden.weight" in checkpoint
        self.streams_width = self.count("hc_count") * self.width
        self.interval = self.count("full_attention_interval", 4)

        match config.get("layer_types"):
            case None:
                self.recurrent = [(layer + 1) % self.interval != 0 for layer in range(self.layers)]
            case [*kinds] if len(kinds) == self.layers and all(str(kind) in _IS_RECURRENT for kind in kinds):
                self.recurrent = [_IS_RECURRENT[kind] for kind in kinds]
            case _:
                raise config.error(f"layer_types should give one of {list(_IS_RECURRENT)} for each layer")
        match config.get("ple_layer_ids", []):
            case []:
                self.ple_layer = None
            case [int(number)] if 1 <= number <= self.layers:
                self.ple_layer = number - 1
            case _:
                raise config.error("ple_layer_ids should name at most one layer, counting from 1")

    def metadata(self) -> dict[str, Any]:
        recurrent = np.array(self.recurrent + [False] * self.has_mtp)
        keys = super().metadata() | {key: self.count(setting) for key, setting in COUNTS.items()}
        keys |= {
            "block_count": len(recurrent),
            "full_attention_interval": self.interval,
            "attention.recurrent_layers": recurrent,
            "attention.compress_ratios": (~recurrent * self.count("indexer_compress_ratio")).astype(np.int32),
            "rope.dimension_count": int(self.head_width * self.rope.number("partial_rotary_factor", 1)),
            "rope.dimension_sections": self.rope_sections(),
            "ssm.inner_size": self.count("linear_num_value_heads") * self.count("linear_key_head_dim"),
        }
        if self.has_mtp:
            keys["nextn_predict_layers"] = 1
        if self.ple_layer is not None:
            keys |= self.ngram_metadata()
        return keys

    def rope_sections(self) -> Any:
        match self.rope.get("mrope_section", [11, 11, 10]):
            case [int(time), int(height), int(width)]:
                return np.array([time, height, width, 0], np.int32)
        raise self.config.error("mrope_section should be three integers")

    def ngram_metadata(self) -> dict[str, Any]:
        source = f"{self.trunk}.layers.{self.ple_layer}.ple.ple_embedding"
        heads, row = self.ngram_geometry()

        def constants(name: str, count: int) -> Any:
            return self.checkpoint.take_integers(f"{source}.{name}", count).astype(np.uint64)

        keys = {
            "embedding_length_per_layer_input": row,
            "ple.layers": np.array([self.ple_layer], np.int32),
            "ple.ngram_size": self.count("ngram_size"),
            "ple.heads_per_ngram": self.count("heads_per_ngram"),
            "ple.conv_kernel": self.count("ple_conv_kernel_size"),
            "ple.layer_multipliers": constants("layer_multipliers", self.count("ngram_size")),
            "ple.head_offsets": constants("ngram_heads_offsets", heads),
            "ple.head_vocab_sizes": constants("ngram_heads_vocab_sizes", heads),
        }
        match self.config.get("eos_token_id"):
            case int(eos) | [int(eos), *_] if (
                0 <= eos < self.vocabulary
            ):  # of several, transformers takes the first
                keys["ple.eos_token_id"] = eos
            case _:
                raise self.config.error("eos_token_id should be a token, on which the n-gram hash restarts")
        if self.config.get("image_token_id"):
            keys["ple.image_token_id"] = self.count("image_token_id")
        return keys

    def ngram_geometry(self) -> tuple[int, int]:
        """How many rows of the table a token reads, and their width."""
        heads = (self.count("ngram_size") - 1) * self.count("heads_per_ngram")
        if heads == 0:
            raise self.config.error("ngram_size should be at least 2")
        return heads, self.count("ple_embed_dim", self.width) // heads

    def tensors(self) -> Tensors:
        self.checkpoint.discard("model.visual.")
        yield from self.embeddings(self.trunk)
        for layer, recurrent in enumerate(self.recurrent):
            source = f"{self.trunk}.layers.{layer}"
            if layer == self.ple_layer:
                yield from prefixed(f"blk.{layer}.ple_", self.ple(f"{source}.ple"))
            yield from prefixed(f"blk.{layer}.", self.layer(source, recurrent))
        yield from prefixed("output_hc_", self.mixer(f"{self.trunk}.hyper_connection_mixer"))
        if self.has_mtp:
            yield from prefixed(f"blk.{self.layers}.", self.mtp_head())
        if self.ple_layer is not None:
            yield "per_layer_token_embd.weight", self.ngram_table()

    def layer(self, source: str, recurrent: bool) -> Tensors:
        yield from prefixed("hc_attn_", self.mixer(f"{source}.attn_hyper_connection", writes=True))
        yield from (
            self.gated_delta(f"{source}.linear_attn") if recurrent else self.attention(f"{source}.self_attn")
        )
        yield from prefixed("hc_ffn_", self.mixer(f"{source}.mlp_hyper_connection", writes=True))
        yield from self.moe(f"{source}.mlp")

    def norm(self, source: str, width: int) -> Weight:
        """The checkpoint's norms multiply by 1 + w, and GGUF's by w."""
        return self.take(f"{source}.weight", width).map(lambda weights: weights + np.float32(1))

    def convolution(self, source: str, channels: int, taps: int) -> Weight:
        return self.take(f"{source}.conv1d.weight", channels, 1, taps).reshape(channels, taps)

    def mixer(self, source: str, *, writes: bool = False) -> Tensors:
        rank, wide = self.count("hc_lowrank"), self.streams_width
        yield "norm.weight", self.norm(f"{source}.hc_norm", wide)
        down = self.take(f"{source}.input_mix_weight_down.weight", rank, wide)
        if writes:
            inject = self.take(f"{source}.block_inject_weight.weight", self.count("hc_count"), wide)
            yield "down_inject.weight", join_rows(down, inject)
        else:
            yield "down.weight", down
        yield "up.weight", self.take(f"{source}.input_mix_weight_up.weight", wide, rank)

    def gated_delta(self, source: str) -> Tensors:
        key_heads, heads = self.count("linear_num_key_heads"), self.count("linear_num_value_heads")
        head, width = self.count("linear_key_head_dim"), self.width
        if heads % key_heads:
            raise self.config.error(f"{heads} value heads cannot share {key_heads} key heads")
        qk, v = 2 * key_heads * head, heads * head
        qkv = self.take(f"{source}.in_proj_qkv.weight", qk + v, width)
        gate = self.take(f"{source}.in_proj_z.weight", v, width)
        beta, alpha = (self.take(f"{source}.in_proj_{part}.weight", heads, width) for part in "ba")
        convolution = self.convolution(source, qk + v, self.count("linear_conv_kernel_dim"))
        decay = self.take(f"{source}.A_log", heads).map(lambda logarithm: -np.exp(logarithm))

        # The value heads of one key head are neighbours in the checkpoint, and `key_heads` apart in GGUF.
        by_head = transposed_order(key_heads, heads // key_heads)
        by_value = transposed_order(key_heads, heads // key_heads, head)
        by_channel = np.concatenate([np.arange(qk), qk + by_value])
        yield "attn_qkv_gate.weight", join_rows(qkv.reorder_rows(by_channel), gate.reorder_rows(by_value))
        yield "ssm_beta_alpha.weight", join_rows(beta.reorder_rows(by_head), alpha.reorder_rows(by_head))
        yield "ssm_conv1d.weight", convolution.reorder_rows(by_channel)
        yield "ssm_a", decay.reorder_columns(by_head)
        yield "ssm_dt.bias", self.take(f"{source}.dt_bias", heads).reorder_columns(by_head)
        yield "ssm_norm.weight", self.take(f"{source}.norm.weight", head)  # the one norm without the 1
        yield "ssm_out.weight", self.take(f"{source}.out_proj.weight", width, v).reorder_columns(by_value)

    def attention(self, source: str) -> Tensors:
        head, width = self.head_width, self.width
        yield "attn_q.weight", self.take(f"{source}.q_proj.weight", 2 * self.heads * head, width)
        yield "attn_k.weight", self.take(f"{source}.k_proj.weight", self.kv_heads * head, width)
        yield "attn_v.weight", self.take(f"{source}.v_proj.weight", self.kv_heads * head, width)
        yield "attn_q_norm.weight", self.norm(f"{source}.q_norm", head)
        yield "attn_k_norm.weight", self.norm(f"{source}.k_norm", head)
        yield "attn_output.weight", self.take(f"{source}.o_proj.weight", width, self.heads * head)

        heads, head = self.count("indexer_n_heads"), self.count("indexer_head_dim")
        both = self.take(f"{source}.indexer.index_qk_proj.weight", (heads + 1) * head, width)
        for part, projection in zip("qk", both.split(heads * head), strict=True):
            yield f"indexer.{part}_proj.weight", projection
            yield f"indexer.{part}_norm.weight", self.norm(f"{source}.indexer.{part}_layernorm", head)

    def moe(self, source: str) -> Tensors:
        experts, count, inner = (
            f"{source}.experts",
            self.count("num_experts"),
            self.count("moe_intermediate_size"),
        )
        yield "ffn_gate_inp.weight", self.take(f"{source}.gate.weight", count, self.width)
        if f"{experts}.gate_up_proj" in self.checkpoint:
            yield from self.fused_experts(f"{experts}.gate_up_proj", f"{experts}.down_proj", count, inner)
        else:
            yield from self.separate_experts(experts, ("gate_proj", "up_proj", "down_proj"), count, inner)
        yield "ffn_gate_inp_shexp.weight", self.take(f"{source}.shared_expert_gate.weight", 1, self.width)
        yield from self.swiglu(
            f"{source}.shared_expert", self.count("shared_expert_intermediate_size"), "_shexp"
        )

    def ple(self, source: str) -> Tensors:
        embedding, wide = self.count("ple_embed_dim", self.width), self.streams_width
        yield "key.weight", self.take(f"{source}.key_proj.weight", wide, embedding)
        yield "value.weight", self.take(f"{source}.value_proj.weight", self.width, embedding)
        for norm in ("norm_key", "norm_query", "norm_conv"):
            yield f"{norm}.weight", self.norm(f"{source}.{norm}", wide)
        yield "conv1d.weight", self.convolution(source, wide, self.count("ple_conv_kernel_size"))

    def ngram_table(self) -> Weight:
        source = f"{self.trunk}.layers.{self.ple_layer}.ple.ple_embedding.ngram_embedding"
        _, row = self.ngram_geometry()
        if f"{source}.weight" in self.checkpoint:
            return self.take(f"{source}.weight", None, row)
        parts = range(self.count("split_ngram_parts"))
        return join_rows(*(self.take(f"{source}.shard_{part}.weight", None, row) for part in parts))

    def mtp_head(self) -> Tensors:
        token, hidden = (
            self.take(f"mtp.fc_{part}.weight", self.width, self.width) for part in ("embedding", "hidden")
        )
        yield "nextn.enorm.weight", self.norm("mtp.pre_fc_norm_embedding", self.width)
        yield "nextn.hnorm.weight", self.norm("mtp.pre_fc_norm_hidden", self.streams_width)
        yield "nextn.eh_proj.weight", join_columns(token, hidden)
        yield from self.layer("mtp.layers.0", recurrent=False)
        yield from prefixed("nextn.hc_head_", self.mixer("mtp.hyper_connection_mixer"))
