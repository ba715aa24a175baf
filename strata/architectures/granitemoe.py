"""IBM's Granite MoE: Mixtral with constant factors on the embedding, each block and the logits."""

from strata._program import Program
from strata.architectures._file import ModelFile
from strata.architectures.llama import Llama


def build(file: ModelFile, program: Program) -> None:
    Llama(
        file,
        program,
        embedding_scale=file.number("embedding_scale", 1.0),
        residual_scale=file.number("residual_scale", 1.0),
        logit_scale=1 / file.number("logit_scale"),
    ).build()
