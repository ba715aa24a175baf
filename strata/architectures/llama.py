"""Llama, Mistral and Mixtral: pre-norm blocks of grouped-query attention and SwiGLU, dense or routed."""

from strata._binding.program import Program, Value
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile


class Llama(Decoder):
    adjacent_pairs = True

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        file = self.file
        if file.size("expert_count", 0):
            routes = self.p.route(self.router(layer, x), used=file.size("expert_used_count"))
            self.routed(layer, file.size("feed_forward_length"), x, routes, residual)
        else:
            super().feed_forward(layer, x, residual)
        if shared := file.size("expert_shared_feed_forward_length", 0):
            self.dense(layer, "_shexp", shared, x, residual)


def build(file: ModelFile, program: Program) -> None:
    Llama(file, program).build()
