"""Gemma 3: norms before and after each block, GELU, and a sliding window in five layers of six."""

from functools import cached_property

from strata._binding.program import Program, Value
from strata.architectures._blocks import logits, swiglu, windows
from strata.architectures._decoder import Decoder, index_of
from strata.architectures._file import ModelFile
from strata.architectures._rope import read_local_rates

_LAYERS_OF_27B = 62  # the one model whose attention has another scale, which files do not state


class Gemma3(Decoder):
    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.windows = windows(file, period=6)
        self.key_heads = file.sizes("attention.head_count_kv")
        self.local_width = file.size("attention.key_length_swa", self.head_width)
        is_27b = file.layers == _LAYERS_OF_27B
        self.attention_scale = (file.width / self.heads if is_27b else self.head_width) ** -0.5

    @cached_property
    def local_angles(self) -> Value:
        return self.p.angles(read_local_rates(self.file, self.local_width))

    def width_of(self, layer: str) -> int:
        """Of its heads."""
        return self.local_width if self.windows[index_of(layer)] else self.head_width

    def turn(self, layer: str, norm: str, x: Value) -> Value:
        width = self.width_of(layer)
        angles = self.local_angles if self.windows[index_of(layer)] else self.angles
        weight = self.file.weight(layer + norm, width)
        return self.p.rotate(x, angles, heads=x.width // width, width=width, norm=weight)

    def attention_inputs(self, layer: str, x: Value) -> tuple[Value, Value, Value, int]:
        """Queries, keys, values, and the state that holds the last two."""
        queries = self.heads * self.width_of(layer)
        keys = self.key_heads[index_of(layer)] * self.width_of(layer)
        weights = self.file.stack(layer, "attn_qkv", x.width, attn_q=queries, attn_k=keys, attn_v=keys)
        q, k, v = self.p.project(x, *weights).split(queries, keys, keys)
        return q, self.turn(layer, "attn_k_norm", k), v, self.p.state(layer + "cache")

    def attention_block(self, layer: str, residual: Value) -> Value:
        q, k, v, state = self.attention_inputs(layer, self.norm(layer + "attn_norm", residual))
        y = self.p.attend(
            self.turn(layer, "attn_q_norm", q),
            k,
            v,
            heads=self.heads,
            key_heads=k.width // self.width_of(layer),
            scale=self.attention_scale,
            window=self.windows[index_of(layer)],
            state=state,
        )
        return self.p.project(y, self.file.weight(layer + "attn_output", residual.width, y.width))

    def feed_forward_block(self, layer: str, residual: Value) -> Value:
        weights = swiglu(self.file, layer, "", self.file.sizes("feed_forward_length")[index_of(layer)])
        return self.p.experts(self.norm(layer + "ffn_norm", residual), weights, gelu=True)

    def layer(self, layer: str, residual: Value) -> Value:
        """Returns the residual."""
        self.p.add(
            self.norm(layer + "post_attention_norm", self.attention_block(layer, residual)), into=residual
        )
        return self.p.add(
            self.norm(layer + "post_ffw_norm", self.feed_forward_block(layer, residual)), into=residual
        )

    def build(self) -> None:
        file = self.file
        p = self.p
        embedding = file.weight("token_embd", None, file.width)
        residual = p.embed(embedding, scale=file.width**0.5)
        for index in range(file.layers):
            residual = self.layer(f"blk.{index}.", residual)
        result = logits(file, p, self.norm("output_norm", p.gather(residual)), embedding)
        if limit := file.number_or_zero("final_logit_softcapping"):
            p.softcap(result, limit)


def build(file: ModelFile, program: Program) -> None:
    Gemma3(file, program).build()
