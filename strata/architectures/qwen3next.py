"""Qwen3-Next and Qwen3-Coder-Next: `qwen35moe`, with the delta net's heads in the checkpoint's order."""

import numpy as np

from strata._binding.program import Program, Value
from strata.architectures._delta_net import DeltaNet
from strata.architectures._file import ModelFile
from strata.architectures.qwen35moe import Qwen35Moe


class GroupedDeltaNet(DeltaNet):
    grouped = True

    def inputs(self, x: Value) -> list[Value]:
        file = self.file
        p = self.p
        layer = self.layer
        mixed = self.mixed
        values = self.values
        gates = file.weight(layer + "ssm_ba", 2 * self.heads, file.width)
        if layer + "ssm_in" not in file:
            weights = file.stack(layer, "attn_qkv_gate", file.width, attn_qkv=mixed, attn_gate=values)
            return p.project(x, *weights, gates).split(mixed, values, gates.rows)
        # Early files have each key head's query, key, values and output gates together.
        fused, beta_alpha = p.project(
            x, file.weight(layer + "ssm_in", mixed + values, file.width), gates
        ).split(mixed + values, gates.rows)
        ends = np.cumsum([self.width, self.width, values // self.key_heads])
        parts = np.hsplit(np.arange(fused.width).reshape(self.key_heads, -1), ends)
        return [*p.pick(np.concatenate(parts, axis=None), fused).split(mixed, values), beta_alpha]


class Qwen3Next(Qwen35Moe):
    delta_net = GroupedDeltaNet


def build(file: ModelFile, program: Program) -> None:
    Qwen3Next(file, program).build()
