"""Qwen3.5 and Qwen3.6 with experts, such as Qwen3.6-35B-A3B: routed ones, and a shared one behind a gate."""

from strata._binding.program import Program, Value
from strata.architectures._blocks import gated_mixture
from strata.architectures._file import ModelFile
from strata.architectures.qwen35 import Qwen35


class Qwen35Moe(Qwen35):
    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        gated_mixture(self.file, self.p, layer, x, into=residual)


def build(file: ModelFile, program: Program) -> None:
    Qwen35Moe(file, program).build()
