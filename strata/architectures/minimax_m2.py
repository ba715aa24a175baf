"""MiniMax-M2: queries and keys normed over all their heads at once, and experts chosen by sigmoids."""

from strata._binding.program import Program, Value
from strata.architectures._blocks import SIGMOID, sigmoid_routes
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile


class MinimaxM2(Decoder):
    def rotate(self, x: Value, heads: int, norm: str, angles: Value) -> Value:
        return super().rotate(self.norm(norm, x), heads, norm, angles)

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        file = self.file
        if file.size("expert_gating_func", 0) not in (0, SIGMOID):
            file.refuse("its experts' shares are not sigmoids")
        routes = sigmoid_routes(file, self.p, layer, self.router(layer, x))
        self.routed(layer, file.size("expert_feed_forward_length"), x, routes, residual)


def build(file: ModelFile, program: Program) -> None:
    MinimaxM2(file, program).build()
