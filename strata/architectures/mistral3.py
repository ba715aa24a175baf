"""Ministral 3 and Devstral 2: Llama, with queries that grow once the text outruns the trained context."""

from functools import cached_property

from strata._binding.program import Program, Value
from strata.architectures._file import ModelFile
from strata.architectures._rope import Rope, read_rope, yarn_gain
from strata.architectures.llama import Llama


class Mistral3(Llama):
    @cached_property
    def rope(self) -> Rope:
        file = self.file
        multiplier = file.number_or_zero("rope.scaling.yarn_log_multiplier")
        return read_rope(file, self.head_width, yarn_scale=yarn_gain(file, 1) / yarn_gain(file, multiplier))

    @cached_property
    def angles(self) -> Value:
        return self.p.angles(self.rope.rates, scale=self.rope.scale)

    @cached_property
    def query_angles(self) -> Value:
        growth = self.file.number_or_zero("attention.temperature_scale")
        if not growth:
            return self.angles
        if 2 * len(self.rope.rates) != self.head_width:
            self.file.refuse("queries can grow only if RoPE turns all of a head")
        trained = self.file.size("rope.scaling.original_context_length")
        return self.p.angles(self.rope.rates, scale=self.rope.scale, growth=growth, period=trained)


def build(file: ModelFile, program: Program) -> None:
    Mistral3(file, program).build()
