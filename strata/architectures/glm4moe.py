"""GLM-4.5 to 4.7: dense layers first, and then experts chosen by sigmoids, beside a shared one."""

from strata._binding.program import Program, Value
from strata.architectures._blocks import SIGMOID, sigmoid_routes
from strata.architectures._decoder import Decoder, index_of
from strata.architectures._file import ModelFile


class Glm4Moe(Decoder):
    feed_forward_norm = "post_attention_norm"

    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.norms_heads = "blk.0.attn_q_norm" in file
        has_sigmoids = file.size("expert_gating_func", 0) in (0, SIGMOID)
        if not has_sigmoids or not file.value("expert_weights_norm", False):
            file.refuse(
                "its experts' shares are not sigmoids that add up to 1, which is how strata routes them"
            )

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        file = self.file
        hidden = self.file.size("expert_feed_forward_length")
        if layer != file.head and index_of(layer) < file.size("leading_dense_block_count", 0):
            return super().feed_forward(layer, x, residual)
        routes = sigmoid_routes(file, self.p, layer, self.router(layer, x))
        if shared := file.size("expert_shared_count", 0):
            self.dense(layer, "_shexp", shared * hidden, x, residual)
        self.routed(layer, hidden, x, routes, residual)


def build(file: ModelFile, program: Program) -> None:
    Glm4Moe(file, program).build()
