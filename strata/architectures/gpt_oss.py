"""OpenAI's gpt-oss: biases throughout, attention sinks, and a sliding window in every other layer."""

from functools import cached_property
from typing import Any

from strata._binding.program import Program, Value
from strata.architectures._blocks import swiglu, windows
from strata.architectures._decoder import Decoder, index_of
from strata.architectures._file import ModelFile
from strata.architectures._rope import read_rope

_SWIGLU_LIMIT = 7.0  # the same in every model, so files have no key for it


class GptOss(Decoder):
    feed_forward_norm = "post_attention_norm"

    @cached_property
    def angles(self) -> Value:
        rates, scale = read_rope(self.file, self.head_width, truncates=False)
        return self.p.angles(rates, scale=scale)

    def attention_options(self, layer: str) -> dict[str, Any]:
        window = windows(self.file, period=2)[index_of(layer)]
        return {"window": window, "sinks": self.file.weight(layer + "attn_sinks", self.heads)}

    def attention(self, layer: str, x: Value, residual: Value | None) -> None:
        super().attention(layer, x, residual)
        if residual:
            self.p.add(self.file.weight(layer + "attn_output.bias", residual.width), into=residual)

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        file = self.file
        scores = self.router(layer, x)
        self.p.add(file.weight(layer + "ffn_gate_inp.bias", scores.width), into=scores)
        routes = self.p.route(scores, used=file.size("expert_used_count"))
        weights = swiglu(file, layer, "_exps", file.size("expert_feed_forward_length"), scores.width)
        biases = [
            file.floats(f"{layer}ffn_{part}_exps.bias", weight.count, weight.rows)
            for part, weight in zip(("gate", "up", "down"), weights, strict=True)
        ]
        self.p.experts(x, weights, routes=routes, biases=biases, limit=_SWIGLU_LIMIT, into=residual)


def build(file: ModelFile, program: Program) -> None:
    GptOss(file, program).build()
