"""The tensor formats that strata runs, by their GGUF type ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True, slots=True)
class Format:
    """A way to store weights: every `block_weights` of them take `block_bytes`."""

    id: int
    name: str
    block_weights: int
    block_bytes: int

    def nbytes(self, count: int) -> int:
        """The size of `count` weights, which must fill whole blocks."""
        if count % self.block_weights:
            raise ValueError(f"{count} weights do not fill {self.name} blocks of {self.block_weights}")
        return count // self.block_weights * self.block_bytes


FORMATS: Mapping[str, Format] = MappingProxyType(
    {
        format.name: format
        for format in (
            Format(0, "F32", 1, 4),
            Format(1, "F16", 1, 2),
            Format(30, "BF16", 1, 2),
            Format(42, "Q2_0", 64, 18),
            Format(2, "Q4_0", 32, 18),
            Format(3, "Q4_1", 32, 20),
            Format(6, "Q5_0", 32, 22),
            Format(7, "Q5_1", 32, 24),
            Format(8, "Q8_0", 32, 34),
            Format(10, "Q2_K", 256, 84),
            Format(11, "Q3_K", 256, 110),
            Format(12, "Q4_K", 256, 144),
            Format(13, "Q5_K", 256, 176),
            Format(14, "Q6_K", 256, 210),
            Format(19, "IQ1_S", 256, 50),
            Format(29, "IQ1_M", 256, 56),
            Format(16, "IQ2_XXS", 256, 66),
            Format(17, "IQ2_XS", 256, 74),
            Format(22, "IQ2_S", 256, 82),
            Format(18, "IQ3_XXS", 256, 98),
            Format(21, "IQ3_S", 256, 110),
            Format(20, "IQ4_NL", 32, 18),
            Format(23, "IQ4_XS", 256, 136),
            Format(39, "MXFP4", 32, 17),
            Format(40, "NVFP4", 64, 36),
        )
    }
)
FORMATS_BY_ID: Mapping[int, Format] = MappingProxyType({format.id: format for format in FORMATS.values()})

# GGUF's other types, so that an error can name them.
UNSUPPORTED: Mapping[int, str] = MappingProxyType(
    {
        4: "Q4_2",
        5: "Q4_3",
        9: "Q8_1",
        15: "Q8_K",
        24: "I8",
        25: "I16",
        26: "I32",
        27: "I64",
        28: "F64",
        31: "Q4_0_4_4",
        32: "Q4_0_4_8",
        33: "Q4_0_8_8",
        34: "TQ1_0",
        35: "TQ2_0",
        36: "IQ4_NL_4_4",
        37: "IQ4_NL_4_8",
        38: "IQ4_NL_8_8",
        41: "Q1_0",
        43: "F8_E4M3",
    }
)
