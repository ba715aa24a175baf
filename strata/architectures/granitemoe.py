"""IBM's Granite MoE: Mixtral with constant factors on the embedding, each block and the logits."""

from strata._binding.program import Program
from strata.architectures._file import ModelFile
from strata.architectures.llama import Llama


class GraniteMoe(Llama):
    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.embedding_scale = file.number("embedding_scale", 1.0)
        self.residual_scale = file.number("residual_scale", 1.0)
        self.logit_scale = 1 / file.number("logit_scale")


def build(file: ModelFile, program: Program) -> None:
    GraniteMoe(file, program).build()
