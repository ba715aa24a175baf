"""BERT, for embeddings and as a cross-encoder: attention both ways, and a norm after each block.

The caller gives each row its position's embedding, so the order of the rows is free. It puts [CLS] last.
"""

import numpy as np
from numpy.typing import NDArray

from strata._binding.program import Program, Value
from strata.architectures._encoder import EncoderBlocks
from strata.architectures._file import ModelFile, Pooling


def position_table(file: ModelFile) -> NDArray[np.float32]:
    """[segment, position]: what is added to a token's embedding there."""
    segments = file.floats("token_types", file.weight("token_types", None, file.width).rows, file.width)
    return segments[:2, None] + file.floats("position_embd", file.context, file.width)


def _score(file: ModelFile, blocks: EncoderBlocks, x: Value) -> None:
    if "cls" not in file:
        file.refuse("it lacks its pooler, without which its scores are wrong: open the model's safetensors")
    pooled = blocks.p.softcap(blocks.linear("cls", x, file.width), 1.0)  # which is tanh
    blocks.linear("cls.output", pooled, 1)


def build(file: ModelFile, program: Program) -> None:
    if file.pooling is Pooling.LAST:
        file.refuse("a BERT that pools its last token is not supported")
    blocks = EncoderBlocks(file, program)
    file.weight("token_types", None, file.width)
    file.weight("position_embd", file.context, file.width)
    x = program.embed(file.weight("token_embd", None, file.width))
    x = blocks.norm("token_embd_norm", program.add(program.input(file.width), into=x))
    for i in range(file.layers):
        layer = f"blk.{i}."
        blocks.linear(layer + "attn_output", blocks.attention(layer, x), file.width, into=x)
        if i == file.layers - 1:  # no later attention reads the other rows
            x = program.gather(x)
        x = blocks.norm(layer + "attn_output_norm", x)
        hidden = blocks.gelu_of(layer + "ffn_up", x, file.size("feed_forward_length"))
        x = blocks.norm(
            layer + "layer_output_norm", blocks.linear(layer + "ffn_down", hidden, file.width, into=x)
        )
    if file.pooling is Pooling.RANK:
        _score(file, blocks, x)
    else:
        file.ignore("cls.")
