"""Llama, Mistral and Mixtral: pre-norm blocks of grouped-query attention and SwiGLU, dense or routed."""

from dataclasses import dataclass

from strata._program import Program, Value
from strata.architectures._blocks import logits, rope_rates, swiglu
from strata.architectures._file import ModelFile


@dataclass
class Llama:
    file: ModelFile
    p: Program
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        file = self.file
        self.heads = file.size("attention.head_count")
        self.key_heads = file.size("attention.head_count_kv", self.heads)
        self.head_width = file.size("attention.key_length", file.width // self.heads)
        self.attention_scale = file.number("attention.scale", self.head_width**-0.5)

    def norm(self, name: str, x: Value) -> Value:
        return self.p.norm(x, self.file.weight(name, self.file.width))

    def attention(self, layer: str, residual: Value, angles: Value) -> None:
        file, p = self.file, self.p
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        weights = file.stack(layer, "attn_qkv", file.width, attn_q=queries, attn_k=keys, attn_v=keys)
        q, k, v = p.project(self.norm(layer + "attn_norm", residual), *weights).split(queries, keys, keys)
        for name, value in (("attn_q.bias", q), ("attn_k.bias", k), ("attn_v.bias", v)):
            if layer + name in file:
                p.add(file.weight(layer + name, value.width), into=value)
        q = p.rotate(q, angles, heads=self.heads, width=self.head_width, adjacent=True)
        k = p.rotate(k, angles, heads=self.key_heads, width=self.head_width, adjacent=True)
        y = p.attend(q, k, v, heads=self.heads, key_heads=self.key_heads, scale=self.attention_scale)
        p.project(
            y,
            file.weight(layer + "attn_output", file.width, queries),
            scale=self.residual_scale,
            into=residual,
        )

    def feed_forward(self, layer: str, residual: Value) -> None:
        file, p, scale = self.file, self.p, self.residual_scale
        x, hidden = self.norm(layer + "ffn_norm", residual), file.size("feed_forward_length")
        if experts := file.size("expert_count", 0):
            scores = p.project(x, file.weight(layer + "ffn_gate_inp", experts, file.width))
            routes = p.route(scores, used=file.size("expert_used_count"))
            p.experts(
                x, swiglu(file, layer, "_exps", hidden, experts), routes=routes, scale=scale, into=residual
            )
        else:
            p.experts(x, swiglu(file, layer, "", hidden), scale=scale, into=residual)
        if shared := file.size("expert_shared_feed_forward_length", 0):
            p.experts(x, swiglu(file, layer, "_shexp", shared), scale=scale, into=residual)

    def build(self) -> None:
        file, p = self.file, self.p
        embedding = file.weight("token_embd", None, file.width)
        angles = p.angles(rope_rates(file, self.head_width))
        residual = p.embed(embedding, scale=self.embedding_scale)
        for i in range(file.layers):
            self.attention(f"blk.{i}.", residual, angles)
            if i == file.layers - 1:  # no later attention reads this layer's other rows
                residual = p.gather(residual)
            self.feed_forward(f"blk.{i}.", residual)
        logits(file, p, self.norm("output_norm", residual), embedding, self.logit_scale)


def build(file: ModelFile, program: Program) -> None:
    Llama(file, program).build()
