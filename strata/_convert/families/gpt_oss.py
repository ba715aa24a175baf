"""gpt-oss. Its experts are published in MXFP4, and then stay so, whatever format is asked for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._binding.blocks import dequantize
from strata._convert.families.base import Tensors
from strata._convert.families.decoder import Decoder
from strata._convert.weight import Indices, Mxfp4Weight, Weight

_BLOCK = 32  # weights
_COUNTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "intermediate_size",
}


class GptOss(Decoder):
    architecture = "gpt-oss"
    default_rope_base = 150000.0
    feed_forward_norm = "post_attention_norm"
    has_biases = True

    def metadata(self) -> dict[str, Any]:
        self.config.require(swiglu_limit=7, swiglu_alpha=1.702)
        keys = super().metadata() | self.copied(_COUNTS) | self.window_metadata(period=2)
        if self.rope_type == "yarn":
            keys.setdefault("rope.scaling.yarn_truncate", True)  # which readers of this family do not assume
        return keys

    def attention(self, source: str) -> Tensors:
        yield from super().attention(source)
        yield "attn_output.bias", self.take(f"{source}.o_proj.bias", self.width)
        yield "attn_sinks.weight", self.take(f"{source}.sinks", self.heads)

    def feed_forward(self, source: str, index: int) -> Tensors:
        """The gate's rows and the others take turns."""
        count = self.count("num_local_experts")
        inner = self.count("intermediate_size")
        yield "ffn_gate_inp.weight", self.take(f"{source}.router.weight", count, self.width)
        yield "ffn_gate_inp.bias", self.take(f"{source}.router.bias", count)
        both = self.matrices(f"{source}.experts.gate_up_proj", count, 2 * inner, self.width)
        biases = self.take(f"{source}.experts.gate_up_proj_bias", count, 2 * inner)
        for first, part in enumerate(("gate", "up")):
            yield f"ffn_{part}_exps.weight", _every_other_row(both, first)
            columns = biases.reorder_columns(np.arange(first, 2 * inner, 2))
            yield f"ffn_{part}_exps.bias", columns.reshape(count, inner)
        yield "ffn_down_exps.weight", self.matrices(f"{source}.experts.down_proj", count, self.width, inner)
        yield "ffn_down_exps.bias", self.take(f"{source}.experts.down_proj_bias", count, self.width)

    def matrices(self, name: str, count: int, height: int, width: int) -> Weight:
        if name in self.checkpoint or width % _BLOCK:
            return self.take(name, count, width, height).transposed()
        blocks = width // _BLOCK
        read_codes = self.checkpoint.take_bytes(f"{name}_blocks", count, height, blocks, _BLOCK // 2)
        read_scales = self.checkpoint.take_bytes(f"{name}_scales", count, height, blocks)

        def read_blocks(rows: Indices) -> NDArray[np.uint8]:
            """Here a byte holds two neighbours, and in GGUF a weight from each half of the block."""
            pairs = read_codes(rows)
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(rows), blocks, 2, _BLOCK // 2)
            packed = codes[:, :, 0] | codes[:, :, 1] << 4
            return np.concatenate([read_scales(rows)[..., None], packed], -1).reshape(len(rows), -1)

        return Mxfp4Weight(
            (count, height, width), lambda rows: dequantize(read_blocks(rows), "MXFP4"), read_blocks
        )


def _every_other_row(weight: Weight, first: int) -> Weight:
    count, height, width = weight.shape
    half = Weight((count, height // 2, width), lambda rows: weight.read(2 * rows + first))
    if isinstance(weight, Mxfp4Weight):
        return Mxfp4Weight(half.shape, half.read, lambda rows: weight.read_blocks(2 * rows + first))
    return half
