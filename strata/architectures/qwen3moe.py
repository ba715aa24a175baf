"""Qwen3's mixtures of experts, Qwen3-Coder among them: routed experts, and no shared one."""

from strata._binding.program import Program, Value
from strata.architectures._file import ModelFile
from strata.architectures.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def feed_forward(self, layer: str, x: Value, residual: Value) -> None:
        routes = self.p.route(self.router(layer, x), used=self.file.size("expert_used_count"))
        self.routed(layer, self.file.size("expert_feed_forward_length"), x, routes, residual)


def build(file: ModelFile, program: Program) -> None:
    Qwen3Moe(file, program).build()
