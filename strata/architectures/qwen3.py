"""Qwen3: the plain decoder, with a norm on each head's query and key. It also embeds and reranks."""

from strata._binding.program import Program, Value, Weight
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile, Pooling


class Qwen3(Decoder):
    norms_heads = True


class PoolingQwen3(Qwen3):
    """Its result is the last token's hidden state, or for a reranker that token's logits of yes and no."""

    def finish(self, hidden: Value, embedding: Weight) -> None:
        file = self.file
        file.ignore("output.")
        if file.pooling is Pooling.RANK:
            self.p.project(hidden, file.weight("cls.output", 2, file.width))
        elif file.pooling is not Pooling.LAST:
            file.refuse(
                f"a Qwen3 that pools by {file.pooling.name}, and not its last token, is not supported"
            )


def build(file: ModelFile, program: Program) -> None:
    (PoolingQwen3 if file.pooling else Qwen3)(file, program).build()
