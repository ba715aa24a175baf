"""Qwen3.8-Flash-Next: residual streams, Gated DeltaNet and sparse attention, experts, an n-gram table."""

from functools import cache

import numpy as np

from strata._binding.program import Program, Value, Weight
from strata.architectures._blocks import gated_mixture, logits
from strata.architectures._delta_net import DeltaNet, recurrent_layers
from strata.architectures._file import ModelFile
from strata.architectures._mtp import Trunk
from strata.architectures._rope import read_axes, read_rope

_LARGEST_BLOCK = 64  # tokens, since a block must lie within one page of the KV cache


class FlashNext(Trunk):
    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.streams = file.size("hyper_connection.count")
        self.wide = self.streams * file.width
        rates, scale = read_rope(file, file.size("attention.key_length"))
        axes = read_axes(file, len(rates))
        self.angles = cache(lambda delay=0: p.angles(rates, delay=delay, scale=scale, axes=axes))

    def stream_norm(self, name: str, x: Value) -> Value:
        return self.p.norm(x, self.file.weight(name, self.wide), groups=self.streams)

    def read(self, stem: str, residual: Value, *, writes: bool = True) -> tuple[Value, Value]:
        """A hyper-connection: the streams mixed into a block's input, and each one's share of its output."""
        file = self.file
        p = self.p
        rank = self.file.size("hyper_connection.low_rank")
        normed = self.stream_norm(stem + "norm", residual)
        parts = {"down": rank, "inject": self.streams} if writes else {"down": rank}
        both = p.project(normed, *file.stack(stem, "down_inject", self.wide, **parts), scale=1 / self.streams)
        low, shares = both.split(rank, both.width - rank)
        gates = p.project(p.silu(low), file.weight(stem + "up", self.wide, rank))
        return p.hyper_mix(normed, gates, count=self.streams), shares

    def indexer(self, stem: str, x: Value, block: int, state: int) -> tuple[Value, Value]:
        """Queries and keys. A block's key is the mean of its raw keys, normed, at its first position."""
        file = self.file
        p = self.p
        heads = file.size("attention.indexer.head_count")
        width = file.size("attention.indexer.key_length")
        weights = (
            file.weight(stem + "q_proj", heads * width, file.width),
            file.weight(stem + "k_proj", width, file.width),
        )
        q, k = p.project(x, *weights).split(heads * width, width)
        k = p.convolve(k, Weight.constant(np.full((width, block), 1 / block)), state=state)
        return (
            p.rotate(q, self.angles(), heads=heads, width=width, norm=file.weight(stem + "q_norm", width)),
            p.rotate(
                k, self.angles(block - 1), heads=1, width=width, norm=file.weight(stem + "k_norm", width)
            ),
        )

    def attention(self, layer: str, x: Value, block: int, *, stores_only: bool = False) -> Value:
        file = self.file
        p = self.p
        heads = file.size("attention.head_count")
        key_heads = file.size("attention.head_count_kv")
        width = file.size("attention.key_length")
        gated = 2 * heads * width
        keys = key_heads * width
        budget = file.size("attention.indexer.top_k")
        if block > _LARGEST_BLOCK or budget % block:
            file.refuse(f"the indexer cannot keep {budget} tokens in blocks of {block}")
        weights = file.stack(layer, "attn_qkv", file.width, attn_q=gated, attn_k=keys, attn_v=keys)
        if stores_only:
            weights = weights[-2:]  # no queries, unless they are in one matrix with the rest
        projected = p.project(x, *weights)
        query_and_gate, k, v = projected.split(projected.width - 2 * keys, keys, keys)

        def rotate(part: Value, count: int, norm: str) -> Value:
            return p.rotate(
                part, self.angles(), heads=count, width=width, norm=file.weight(layer + norm, width)
            )

        # The rotations come last, since a GPU stores the keys as it rotates them.
        index = self.indexer(layer + "indexer.", x, block, p.state(layer + "raw keys"))
        if stores_only:
            p.store_blocks(index[1], block=block, state=p.state(layer + "blocks"))
            p.store(
                rotate(k, key_heads, "attn_k_norm"), v, key_heads=key_heads, state=p.state(layer + "cache")
            )
            return x
        selection = p.select(*index, block=block, count=budget // block, state=p.state(layer + "blocks"))
        y = p.attend(
            rotate(query_and_gate, heads, "attn_q_norm"),
            rotate(k, key_heads, "attn_k_norm"),
            v,
            heads=heads,
            key_heads=key_heads,
            scale=width**-0.5,
            selection=selection,
            block=block,
            gate=query_and_gate,
            state=p.state(layer + "cache"),
        )
        return p.project(y, file.weight(layer + "attn_output", file.width, heads * width))

    def ngram_features(self) -> Value:
        file = self.file
        p = self.p
        order = self.file.size("ple.ngram_size")
        if "ple_ngram_embd.0" in file or file.size("ple.row_count", 0):
            file.refuse(
                "its n-gram table is in another engine's dialect; use a pack with per_layer_token_embd"
            )
        heads = (order - 1) * file.size("ple.heads_per_ngram")
        return p.ngram_embed(
            file.weight("per_layer_token_embd", None, file.size("embedding_length_per_layer_input")),
            file.integers("ple.layer_multipliers", least=order)[:order],
            file.integers("ple.head_offsets", least=heads)[:heads],
            file.integers("ple.head_vocab_sizes", least=heads)[:heads],
            boundary=file.size("ple.eos_token_id", 0),
        )

    def ngrams(self, stem: str, features: Value, residual: Value) -> None:
        file = self.file
        p = self.p
        order = self.file.size("ple.ngram_size")
        weights = (
            file.weight(stem + "key", self.wide, features.width),
            file.weight(stem + "value", file.width, features.width),
        )
        key, value = p.project(features, *weights).split(self.wide, file.width)
        key = self.stream_norm(stem + "norm_key", key)
        query = self.stream_norm(stem + "norm_query", residual)
        gated = p.match_gate(key, query, value)
        p.add(gated, into=residual)
        taps = file.weight(stem + "conv1d", self.wide, file.size("ple.conv_kernel"))
        p.convolve(
            self.stream_norm(stem + "norm_conv", gated), taps, dilation=order, silu=True, into=residual
        )

    def layer(self, layer: str, residual: Value, block: int) -> None:
        """`block` is the indexer's block size, or 0 for Gated DeltaNet."""
        x, shares = self.read(layer + "hc_attn_", residual)
        if block:
            y = self.attention(layer, x, block)
        else:
            y = DeltaNet(self.file, self.p, layer).apply(x, silu=False)
        self.p.hyper_write(y, shares, into=residual)
        x, shares = self.read(layer + "hc_ffn_", residual)
        self.p.hyper_write(gated_mixture(self.file, self.p, layer, x), shares, into=residual)

    def build(self) -> None:
        file = self.file
        recurrent = recurrent_layers(file)
        blocks = self.blocks()
        embedding = file.weight("token_embd", None, file.width)
        ngram_layers = [i for i in file.integers("ple.layers", []) if i < file.layers]
        # The host looks these up once, while a device works on the layers that come before.
        features = cache(self.ngram_features)
        residual = self.embed_rows(embedding, streams=self.streams)
        for i in range(file.layers):
            if not recurrent[i] and not blocks[i]:
                file.refuse(f"attention.compress_ratios gives the attention of layer {i} no block size")
            if i in ngram_layers:
                self.ngrams(f"blk.{i}.ple_", features(), residual)
            self.layer(f"blk.{i}.", residual, 0 if recurrent[i] else blocks[i])
        if file.head:
            self.finish_with_head(residual, embedding)
        else:
            self.logits(residual, embedding)

    def blocks(self) -> list[int]:
        """The indexer's block size in each layer."""
        return self.file.integers("attention.compress_ratios", least=self.file.layers)

    def head_block(self) -> int:
        """Sidecars give the head no block size, so it takes the trunk's."""
        return max(*self.blocks(), 1)

    def logits(self, hidden: Value, embedding: Weight, *, of_head: bool = False) -> None:
        mixer = self.file.head + "nextn.hc_head_" if of_head else "output_hc_"
        x, _ = self.read(mixer, self.p.gather(hidden), writes=False)
        logits(self.file, self.p, x, embedding)

    def store_head_state(self, slots: Value) -> None:
        x, _ = self.read(self.file.head + "hc_attn_", slots)
        self.attention(self.file.head, x, self.head_block(), stores_only=True)

    def head_layer(self, slots: Value) -> Value:
        self.layer(self.file.head, slots, self.head_block())
        return slots


def build(file: ModelFile, program: Program) -> None:
    FlashNext(file, program).build()
