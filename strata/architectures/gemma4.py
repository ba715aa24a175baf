"""Gemma 4: Gemma 3 with experts beside the dense block, or, if small, with an embedding for each layer."""

import numpy as np

from strata._binding.program import Program, Value, Weight
from strata.architectures._blocks import swiglu
from strata.architectures._decoder import index_of
from strata.architectures._file import ModelFile
from strata.architectures.gemma3 import Gemma3


class Gemma4(Gemma3):
    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.attention_scale = 1.0
        self.first_sharing = file.layers - file.size("attention.shared_kv_layers", 0)
        self.last_cached: dict[int, tuple[Value, Value, int]] = {}  # by window
        self.layer_embeddings: list[Value] = []

    def attention_inputs(self, layer: str, x: Value) -> tuple[Value, Value, Value, int]:
        file = self.file
        p = self.p
        index = index_of(layer)
        width = self.width_of(layer)
        rows = {"attn_q": self.heads * width}
        if index >= self.first_sharing:
            if self.windows[index] not in self.last_cached:
                file.refuse(f"layer {index} shares keys and values, but no layer of its kind has any")
            file.ignore(layer + "attn_k")
            file.ignore(layer + "attn_v")
            q = p.project(x, file.weight(layer + "attn_q", rows["attn_q"], x.width))
            return q, *self.last_cached[self.windows[index]]
        rows["attn_k"] = self.key_heads[index] * width
        if layer + "attn_v" in file or layer + "attn_qkv" in file:  # or else the keys serve as values too
            rows["attn_v"] = rows["attn_k"]
        parts = p.project(x, *file.stack(layer, "attn_qkv", x.width, **rows)).split(*rows.values())
        k = self.turn(layer, "attn_k_norm", parts[1])
        v = p.norm(parts[-1], Weight.constant(np.ones(width)), groups=self.key_heads[index])
        self.last_cached[self.windows[index]] = k, v, p.state(layer + "cache")
        return parts[0], *self.last_cached[self.windows[index]]

    def feed_forward_block(self, layer: str, residual: Value) -> Value:
        file = self.file
        p = self.p
        dense = super().feed_forward_block(layer, residual)
        if layer + "ffn_gate_inp" not in file:
            return dense
        gains = Weight.constant(file.floats(layer + "ffn_gate_inp.scale", file.width) * file.width**-0.5)
        scores = self.router(layer, p.norm(residual, gains))
        x = self.norm(layer + "pre_ffw_norm_2", residual)
        weights = swiglu(file, layer, "_exps", file.size("expert_feed_forward_length"), scores.width)
        routed = p.experts(x, weights, routes=p.route(scores, used=file.size("expert_used_count")), gelu=True)
        return p.add(
            self.norm(layer + "post_ffw_norm_2", routed), into=self.norm(layer + "post_ffw_norm_1", dense)
        )

    def embed_for_layers(self, tokens: Value, width: int) -> list[Value]:
        file = self.file
        p = self.p
        total = file.layers * width
        mixed = p.project(
            tokens, file.weight("per_layer_model_proj", total, file.width), scale=file.width**-0.5
        )
        gains = Weight.constant(file.floats("per_layer_proj_norm", width) * 0.5**0.5)
        own = p.embed(file.weight("per_layer_token_embd", None, total), scale=(width / 2) ** 0.5)
        return p.add(own, into=p.norm(mixed, gains, groups=file.layers)).split(*[width] * file.layers)

    def layer(self, layer: str, residual: Value) -> Value:
        file = self.file
        p = self.p
        width = file.size("embedding_length_per_layer_input", 0)
        if width and not self.layer_embeddings:
            self.layer_embeddings = self.embed_for_layers(residual, width)
        super().layer(layer, residual)
        if width:
            gate = p.gelu(p.project(residual, file.weight(layer + "inp_gate", width, file.width)))
            gated = p.multiply(gate, self.layer_embeddings[index_of(layer)])
            added = p.project(gated, file.weight(layer + "proj", file.width, width))
            p.add(self.norm(layer + "post_norm", added), into=residual)
        if layer + "layer_output_scale" not in file:
            return residual
        return p.multiply(
            residual, Weight.constant(file.floats(layer + "layer_output_scale", 1).repeat(file.width))
        )


def build(file: ModelFile, program: Program) -> None:
    Gemma4(file, program).build()
