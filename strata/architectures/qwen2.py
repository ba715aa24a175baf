"""Qwen2 and Qwen2.5: the plain decoder, whose queries, keys and values have biases."""

from strata._binding.program import Program
from strata.architectures._decoder import Decoder
from strata.architectures._file import ModelFile


def build(file: ModelFile, program: Program) -> None:
    Decoder(file, program).build()
