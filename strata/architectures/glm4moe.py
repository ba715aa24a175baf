"""GLM-4.5 to 4.7: dense layers first, and then experts chosen by sigmoids, beside a shared one."""

from strata._binding.program import Program, Value
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile

SIGMOID = 2  # as `expert_gating_func` names it; 0 is "not set"


class Glm4Moe(Decoder):
    feed_forward_norm = "post_attention_norm"

    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.norms_heads = "blk.0.attn_q_norm" in file
        has_sigmoids = file.size("expert_gating_func", 0) in (0, SIGMOID)
        if not has_sigmoids or not file.value("expert_weights_norm", False):
            file.refuse(
                "its experts' shares are not sigmoids that add up to 1, which is how strata routes GLM"
            )
        if file.size("expert_group_count", 0) > file.size("expert_group_used_count", 0):
            file.refuse("routing within groups of experts is not supported")

    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        file = self.file
        hidden = self.file.size("expert_feed_forward_length")
        if layer != file.head and int(layer.split(".")[1]) < file.size("leading_dense_block_count", 0):
            return super().feed_forward(layer, x, residual)
        scores = self.router(layer, x)
        bias = layer + "exp_probs_b.bias"
        routes = self.p.route(
            scores,
            used=file.size("expert_used_count"),
            scale=file.number("expert_weights_scale", 1.0),
            sigmoid=True,
            bias=file.weight(bias, scores.width) if bias in file else None,
        )
        if shared := file.size("expert_shared_count", 0):
            self.dense(layer, "_shexp", shared * hidden, x, residual)
        self.routed(layer, hidden, x, routes, residual)


def build(file: ModelFile, program: Program) -> None:
    Glm4Moe(file, program).build()
