"""The blocks that BERT and the vision towers share: biased projections, LayerNorm, attention both ways."""

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import WeightsFile


class EncoderBlocks:
    """A `layer` is the prefix of its tensors' names."""

    def __init__(self, file: WeightsFile, p: Program) -> None:
        self.file = file
        self.p = p
        self.heads = file.size("attention.head_count")
        self.head_width = file.width // self.heads
        if file.width % self.heads:
            file.refuse(f"{self.heads} heads cannot share a width of {file.width}")

    def norm(self, name: str, x: Value) -> Value:
        file = self.file
        return self.p.layer_norm(x, file.weight(name, x.width), file.weight(name + ".bias", x.width))

    def linear(self, name: str, x: Value, rows: int | None, into: Value | None = None) -> Value:
        y = self.p.project(x, self.file.weight(name, rows, x.width), into=into)
        return self.p.add(self.file.weight(name + ".bias", y.width), into=y)

    def attention(self, layer: str, x: Value, angles: Value | None = None) -> Value:
        """Before its output projection."""
        file = self.file
        p = self.p
        parts = dict.fromkeys(("attn_q", "attn_k", "attn_v"), file.width)
        projected = p.project(x, *file.stack(layer, "attn_qkv", file.width, **parts))
        if (bias := file.biases(layer, "attn_qkv", **parts)) is not None:
            p.add(Weight.constant(bias), into=projected)
        queries_and_keys, v = projected.split(2 * file.width, file.width)
        if angles:
            queries_and_keys = p.rotate(queries_and_keys, angles, heads=2 * self.heads, width=self.head_width)
        q, k = queries_and_keys.split(file.width, file.width)
        return p.attend_all(q, k, v, heads=self.heads, scale=self.head_width**-0.5)

    def gelu_of(self, name: str, x: Value, rows: int | None, *, tanh: bool = False) -> Value:
        y = self.p.project(x, self.file.weight(name, rows, x.width))
        return self.p.biased_gelu(y, self.file.weight(name + ".bias", y.width), tanh=tanh)
