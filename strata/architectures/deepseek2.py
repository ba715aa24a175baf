"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: `glm4moe`'s experts, and latent attention."""

from functools import cached_property

import numpy as np

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import ModelFile
from strata.architectures._rope import read_rope, yarn_gain
from strata.architectures.glm4moe import Glm4Moe


class Deepseek2(Glm4Moe):
    feed_forward_norm = "ffn_norm"

    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        if not file.size("attention.key_length_mla", 0):
            file.refuse("it was converted before latent attention had a layout of its own: get a newer file")
        has_biases = f"blk.{file.layers - 1}.exp_probs_b.bias" in file
        if not file.size("expert_gating_func", 0) and not has_biases:  # as in DeepSeek V2
            file.refuse("its experts' shares are not sigmoids")
        self.latent = file.size("attention.kv_lora_rank")
        self.turned = file.size("rope.dimension_count")
        # With this, YaRN's gain is on all of a head, and not only on the part that turns.
        self.mscale = 10 * file.number_or_zero("rope.scaling.yarn_log_multiplier")

    @cached_property
    def angles(self) -> Value:
        rates, scale = read_rope(self.file, self.head_width, yarn_scale=1 if self.mscale else None)
        return self.p.angles(rates, scale=scale)

    def turn(self, x: Value, heads: int = 1) -> Value:
        return self.p.rotate(x, self.angles, heads=heads, width=x.width // heads, adjacent=True)

    def index_weights(self, layer: str) -> list[Weight]:
        """For sparse attention: further matrices on the layer's input."""
        return []

    def select(self, layer: str, low: Value | None, products: list[Value]) -> Value | None:
        """For sparse attention: the tokens to attend to."""
        return None

    def queries(self, layer: str, low: Value) -> Value:
        """Each head's key matrix is applied to its query instead, so that all heads can read one latent."""
        file = self.file
        p = self.p
        heads = self.heads
        width = file.size("attention.key_length_mla")
        plain = width - self.turned
        to_latent = file.weight(layer + "attn_k_b", heads, self.latent, plain)
        q = p.project(low, file.weight(layer + "attn_q_b", heads * width, low.width))
        order = np.concatenate(np.hsplit(np.arange(q.width).reshape(heads, width), [plain]), axis=None)
        unturned, turned = p.pick(order, q).split(heads * plain, heads * self.turned)
        absorbed = p.project_heads(unturned, to_latent)
        parts = np.split(np.arange(absorbed.width + turned.width), [absorbed.width])
        return p.pick(
            np.hstack([part.reshape(heads, -1) for part in parts]), absorbed, self.turn(turned, heads)
        )

    def attention(self, layer: str, x: Value, residual: Value | None) -> None:
        file = self.file
        p = self.p
        state = self.p.state(layer + "cache")
        weights = [file.weight(layer + "attn_kv_a_mqa", self.latent + self.turned, file.width)]
        weights += self.index_weights(layer)
        if residual:
            weights.append(file.weight(layer + "attn_q_a", file.size("attention.q_lora_rank"), file.width))
        compressed, *others = p.project(x, *weights).split(*(weight.rows for weight in weights))
        latent, turned = compressed.split(self.latent, self.turned)
        k = p.join(self.norm(layer + "attn_kv_a_norm", latent), self.turn(turned), count=1)
        low = self.norm(layer + "attn_q_a_norm", others.pop()) if residual else None
        selection = self.select(layer, low, others)
        if not low:
            return p.store(k, None, key_heads=1, state=state)
        y = p.attend(
            self.queries(layer, low),
            k,
            self.latent,
            heads=self.heads,
            key_heads=1,
            scale=yarn_gain(file, self.mscale) ** 2 * file.size("attention.key_length_mla") ** -0.5,
            selection=selection,
            block=1,
            state=state,
        )
        to_values = file.weight(
            layer + "attn_v_b", self.heads, file.size("attention.value_length_mla"), self.latent
        )
        y = p.project_heads(y, to_values)
        p.project(y, file.weight(layer + "attn_output", file.width, y.width), into=residual)


def build(file: ModelFile, program: Program) -> None:
    Deepseek2(file, program).build()
