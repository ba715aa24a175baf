"""Qwen3.5 and Qwen3.6, dense: three layers of Gated DeltaNet to each of gated attention."""

from strata._binding.program import Program, Value
from strata.architectures._delta_net import DeltaNet, recurrent_layers
from strata.architectures._file import ModelFile
from strata.architectures.qwen3 import Qwen3


class Qwen35(Qwen3):
    feed_forward_norm = "post_attention_norm"
    gated_queries = True
    delta_net = DeltaNet

    def mixer(self, index: int, x: Value, residual: Value) -> None:
        if recurrent_layers(self.file)[index]:
            self.delta_net(self.file, self.p, f"blk.{index}.").apply(x, silu=True, into=residual)
        else:
            super().mixer(index, x, residual)


def build(file: ModelFile, program: Program) -> None:
    Qwen35(file, program).build()
