"""The decoder that most families are a variation of: one residual stream, a norm before each block."""

from functools import cached_property
from typing import Any, ClassVar

from strata._binding.program import Program, Value, Weight
from strata.architectures._blocks import logits, swiglu
from strata.architectures._file import ModelFile
from strata.architectures._mtp import Trunk
from strata.architectures._rope import read_axes, read_rope


def index_of(layer: str) -> int:
    return int(layer.split(".")[1])


class Decoder(Trunk):
    """Grouped-query attention and dense SwiGLU. A `layer` is the prefix of its tensors' names."""

    feed_forward_norm: ClassVar[str] = "ffn_norm"
    adjacent_pairs: ClassVar[bool] = False  # whether RoPE pairs neighbours, rather than a head's halves
    gated_queries: ClassVar[bool] = False  # whether each query is followed by a gate for its head's output
    norms_heads = False  # whether queries and keys are normed
    embedding_scale = residual_scale = logit_scale = 1.0

    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.heads = file.size("attention.head_count")
        self.head_width = file.size("attention.key_length", file.width // self.heads)

    @cached_property
    def angles(self) -> Value:
        rates, scale = read_rope(self.file, self.head_width)
        return self.p.angles(rates, scale=scale, axes=read_axes(self.file, len(rates)))

    @cached_property
    def query_angles(self) -> Value:
        return self.angles

    def attention_options(self, layer: str) -> dict[str, Any]:
        """Further arguments of `Program.attend`."""
        return {}

    def norm(self, name: str, x: Value) -> Value:
        return self.p.norm(x, self.file.weight(name, x.width))

    def rotate(self, x: Value, heads: int, norm: str, angles: Value) -> Value:
        weight = self.file.weight(norm, self.head_width) if self.norms_heads else None
        return self.p.rotate(
            x, angles, heads=heads, width=self.head_width, norm=weight, adjacent=self.adjacent_pairs
        )

    def attention(self, layer: str, x: Value, residual: Value | None) -> None:
        """Without a `residual` to add to, this only stores the keys and values."""
        file = self.file
        p = self.p
        state = self.p.state(layer + "cache")
        key_heads = file.size("attention.head_count_kv", self.heads)
        keys = key_heads * self.head_width
        queries = self.heads * self.head_width * (2 if self.gated_queries else 1)
        parts = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        weights = file.stack(layer, "attn_qkv", file.width, **parts)
        if not residual:
            weights = weights[-2:]  # no queries, unless they are in one matrix with the rest
        projected = p.project(x, *weights)
        if (bias := file.biases(layer, "attn_qkv", **parts)) is not None:
            p.add(Weight.constant(bias[-projected.width :]), into=projected)
        q, k, v = projected.split(projected.width - 2 * keys, keys, keys)
        k = self.rotate(k, key_heads, layer + "attn_k_norm", self.angles)
        if not residual:
            return p.store(k, v, key_heads=key_heads, state=state)
        y = p.attend(
            self.rotate(q, self.heads, layer + "attn_q_norm", self.query_angles),
            k,
            v,
            heads=self.heads,
            key_heads=key_heads,
            scale=file.number("attention.scale", self.head_width**-0.5),
            gate=q if self.gated_queries else None,
            state=state,
            **self.attention_options(layer),
        )
        output = file.weight(layer + "attn_output", file.width, y.width)
        p.project(y, output, scale=self.residual_scale, into=residual)

    def mixer(self, index: int, x: Value, residual: Value) -> None:
        """The block of the trunk's layer `index` that looks at other tokens."""
        self.attention(f"blk.{index}.", x, residual)

    def dense(self, layer: str, suffix: str, hidden: int, x: Value, residual: Value) -> None:
        self.p.experts(x, swiglu(self.file, layer, suffix, hidden), scale=self.residual_scale, into=residual)

    def router(self, layer: str, x: Value) -> Value:
        file = self.file
        return self.p.project(x, file.weight(layer + "ffn_gate_inp", file.size("expert_count"), file.width))

    def routed(self, layer: str, hidden: int, x: Value, routes: Value, residual: Value) -> None:
        weights = swiglu(self.file, layer, "_exps", hidden, self.file.size("expert_count"))
        self.p.experts(x, weights, routes=routes, scale=self.residual_scale, into=residual)

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        self.dense(layer, "", self.file.size("feed_forward_length"), x, residual)

    def build(self) -> None:
        file = self.file
        p = self.p
        embedding = file.weight("token_embd", None, file.width)
        residual = self.embed_rows(embedding, scale=self.embedding_scale)
        for i in range(file.layers):
            layer = f"blk.{i}."
            self.mixer(i, self.norm(layer + "attn_norm", residual), residual)
            if i == file.layers - 1 and not file.head:  # no later attention reads this layer's other rows
                residual = p.gather(residual)
            self.feed_forward(layer, self.norm(layer + self.feed_forward_norm, residual), residual)
        self.finish(self.norm("output_norm", residual), embedding)

    def finish(self, hidden: Value, embedding: Weight) -> None:
        if self.file.head:
            self.finish_with_head(hidden, embedding)
        else:
            logits(self.file, self.p, hidden, embedding, self.logit_scale)

    def logits(self, hidden: Value, embedding: Weight, *, of_head: bool = False) -> None:
        logits(self.file, self.p, self.p.gather(hidden), embedding, self.logit_scale)

    def store_head_state(self, slots: Value) -> None:
        layer = self.file.head
        self.attention(layer, self.norm(layer + "attn_norm", slots), None)

    def head_layer(self, slots: Value) -> Value:
        layer = self.file.head
        self.attention(layer, self.norm(layer + "attn_norm", slots), slots)
        self.feed_forward(layer, self.norm(layer + self.feed_forward_norm, slots), slots)
        own = layer + "nextn.shared_head_norm"
        return self.norm(own if own in self.file else "output_norm", slots)
