"""Qwen3.8-Flash-Next: the text model and its MTP head. Projections of one input are stacked into one."""

from typing import Any

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors, prefixed
from strata._convert.families.decoder import MtpNames
from strata._convert.families.qwen35 import DELTA_COUNTS, EXPERT_COUNTS, Qwen35Moe
from strata._convert.settings import Settings
from strata._convert.weight import Weight, join_columns, join_rows

# The keys that are plain copies of a setting.
COUNTS = {
    **DELTA_COUNTS,
    **EXPERT_COUNTS,
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}


class Qwen4Exp(Qwen35Moe):
    architecture = "qwen4exp"
    stacks_projections = True
    default_rotary_share = 1.0
    output_gates = ("sigmoid",)
    mtp = MtpNames(projection="mtp.fc_hidden", output="mtp.hyper_connection_mixer")

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        self.streams = self.count("hc_count")
        self.streams_width = self.streams * self.width
        match config.get("ple_layer_ids", []):
            case []:
                self.ple_layer = None
            case [int(number)] if 1 <= number <= self.layers:
                self.ple_layer = number - 1
            case _:
                raise config.error("ple_layer_ids should name at most one layer, counting from 1")

    def metadata(self) -> dict[str, Any]:
        keys = super().metadata() | self.copied(COUNTS)
        ratios = ~keys["attention.recurrent_layers"] * self.count("indexer_compress_ratio")
        keys["attention.compress_ratios"] = ratios.astype(np.int32)
        return keys if self.ple_layer is None else keys | self.ngram_metadata()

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
            # Of several, transformers takes the first.
            case int(eos) | [int(eos), *_] if 0 <= eos < self.vocabulary:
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
        for layer in range(self.layers):
            source = f"{self.trunk}.layers.{layer}"
            if layer == self.ple_layer:
                yield from prefixed(f"blk.{layer}.ple_", self.ple(f"{source}.ple"))
            yield from prefixed(f"blk.{layer}.", self.layer(source, layer))
        yield from prefixed("output_hc_", self.mixer(f"{self.trunk}.hyper_connection_mixer"))
        if self.has_mtp:
            yield from self.mtp_head()
        if self.ple_layer is not None:
            yield "per_layer_token_embd.weight", self.ngram_table()

    def layer(self, source: str, index: int) -> Tensors:
        yield from prefixed("hc_attn_", self.mixer(f"{source}.attn_hyper_connection", writes=True))
        yield from self.token_mixer(source, index)
        yield from prefixed("hc_ffn_", self.mixer(f"{source}.mlp_hyper_connection", writes=True))
        yield from self.feed_forward(f"{source}.mlp", index)

    def mixer(self, source: str, *, writes: bool = False) -> Tensors:
        rank = self.count("hc_lowrank")
        wide = self.streams_width
        yield "norm.weight", self.norm(f"{source}.hc_norm", wide)
        down = self.take(f"{source}.input_mix_weight_down.weight", rank, wide)
        if writes:
            inject = self.take(f"{source}.block_inject_weight.weight", self.streams, wide)
            yield "down_inject.weight", join_rows(down, inject)
        else:
            yield "down.weight", down
        yield "up.weight", self.take(f"{source}.input_mix_weight_up.weight", wide, rank)

    def attention(self, source: str) -> Tensors:
        yield from super().attention(source)
        heads = self.count("indexer_n_heads")
        head = self.count("indexer_head_dim")
        both = self.take(f"{source}.indexer.index_qk_proj.weight", (heads + 1) * head, self.width)
        for part, projection in zip("qk", both.split(heads * head), strict=True):
            yield f"indexer.{part}_proj.weight", projection
            yield f"indexer.{part}_norm.weight", self.norm(f"{source}.indexer.{part}_layernorm", head)

    def ple(self, source: str) -> Tensors:
        embedding = self.count("ple_embed_dim", self.width)
        wide = self.streams_width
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

    def mtp_projection(self, source: str) -> Weight:
        token = self.take("mtp.fc_embedding.weight", self.width, self.width)
        hidden = self.take(f"{source}.weight", self.width, self.width)
        return join_columns(token, hidden)

    def mtp_output(self, source: str) -> Tensors:
        return prefixed("hc_head_", self.mixer(source))
