"""Gated DeltaNet, the recurrent layer of the hybrid Qwen models."""

from typing import ClassVar

from strata._binding.program import Program, Value
from strata.architectures._file import ModelFile


def recurrent_layers(file: ModelFile) -> list[int]:
    """For each layer, 0 if it has attention."""
    interval = file.size("full_attention_interval", 4)
    usual = [(i + 1) % interval for i in range(file.layers)]
    return file.integers("attention.recurrent_layers", usual, least=file.layers)


class DeltaNet:
    grouped: ClassVar[bool] = False  # whether the heads that share a key head are neighbours

    def __init__(self, file: ModelFile, p: Program, layer: str) -> None:
        self.file = file
        self.p = p
        self.layer = layer
        self.heads = file.size("ssm.time_step_rank")
        self.key_heads = file.size("ssm.group_count")
        self.width = file.size("ssm.state_size")
        if self.heads % self.key_heads:
            file.refuse(f"the delta net's {self.heads} heads cannot share {self.key_heads} key heads")
        self.values = self.heads * self.width
        self.mixed = (self.heads + 2 * self.key_heads) * self.width

    def inputs(self, x: Value) -> list[Value]:
        """Queries, keys and values; the output's gates; and betas and alphas."""
        file = self.file
        layer = self.layer
        return self.p.project(
            x,
            *file.stack(layer, "attn_qkv_gate", file.width, attn_qkv=self.mixed, attn_gate=self.values),
            *file.stack(layer, "ssm_beta_alpha", file.width, ssm_beta=self.heads, ssm_alpha=self.heads),
        ).split(self.mixed, self.values, 2 * self.heads)

    def apply(self, x: Value, *, silu: bool, into: Value | None = None) -> Value:
        file = self.file
        p = self.p
        layer = self.layer
        qkv, gate, beta_alpha = self.inputs(x)
        taps = file.weight(layer + "ssm_conv1d", self.mixed, file.size("ssm.conv_kernel"))
        y = p.gated_delta(
            p.convolve(qkv, taps, silu=True),
            beta_alpha,
            gate,
            rates=file.weight(layer + "ssm_a", self.heads),
            biases=file.weight(layer + "ssm_dt.bias", self.heads),
            norm=file.weight(layer + "ssm_norm", self.width),
            key_heads=self.key_heads,
            silu=silu,
            grouped=self.grouped,
        )
        return p.project(y, file.weight(layer + "ssm_out", file.width, self.values), into=into)
