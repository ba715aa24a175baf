"""Qwen3: the plain decoder, with a norm on each head's query and key."""

from strata._binding.program import Program
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile


class Qwen3(Decoder):
    norms_heads = True


def build(file: ModelFile, program: Program) -> None:
    Qwen3(file, program).build()
