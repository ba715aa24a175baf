"""GLM-5 to 5.2: `glm4moe`'s experts, and latent attention on the tokens that an indexer picks."""

import numpy as np

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import ModelFile
from strata.architectures.glm4moe import Glm4Moe

_GLM_5_2_CONTEXT = 1 << 20
_INDEXER_EPSILON = 1e-6  # fixed in the model's code, so no file has a key for it


class GlmDsa(Glm4Moe):
    feed_forward_norm = "ffn_norm"

    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.latent = file.size("attention.kv_lora_rank")
        self.turned = file.size("rope.dimension_count")
        self.selection: Value | None = None
        # Early files do not say which layers have an indexer, and GLM-5.2 is known by its longer context.
        # It has one in its first two layers and then in every fourth. Earlier models have one in each.
        in_each = file.size("context_length") < _GLM_5_2_CONTEXT
        usual = [in_each or i < 2 or i % 4 == 2 for i in range(file.layers)]
        self.indexes = file.integers("attention.indexer.types", list(usual), least=file.layers)
        if not self.indexes[0]:
            file.refuse("its first layer has no indexer, and no earlier one to take a selection from")

    def turn(self, x: Value, heads: int = 1) -> Value:
        return self.p.rotate(x, self.angles, heads=heads, width=x.width // heads, adjacent=True)

    def index_weights(self, stem: str) -> list[Weight]:
        """The matrices that give the indexer its key, and each of its heads a share."""
        file = self.file
        heads = file.size("attention.indexer.head_count")
        width = file.size("attention.indexer.key_length")
        return [
            file.weight(stem + "attn_k", width, file.width),
            file.weight(stem + "proj", heads, file.width),
        ]

    def index(self, stem: str, low: Value | None, key: Value, shares: Value) -> Value | None:
        """The tokens to attend to. Without queries, this only stores the key."""
        file = self.file
        p = self.p
        state = self.p.state(stem + "keys")
        # A LayerNorm is an RMS norm of what is left without the mean.
        centred = p.project(key, Weight.constant(np.eye(key.width) - 1 / key.width))
        key = p.norm(centred, file.weight(stem + "k_norm", key.width), epsilon=_INDEXER_EPSILON)
        key = self.turn(p.add(file.weight(stem + "k_norm.bias", key.width), into=key))
        if not low:
            p.store_blocks(key, block=1, state=state)
            return None
        queries = p.project(low, file.weight(stem + "attn_q_b", shares.width * key.width, low.width))
        count = file.size("attention.indexer.top_k")
        return p.select(
            self.turn(queries, shares.width), key, block=1, count=count, shares=shares, state=state
        )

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
        stem = layer + "indexer."
        indexes = stem + "proj" in file if layer == file.head else self.indexes[int(layer.split(".")[1])]
        if not indexes:
            file.ignore(stem)
        weights = [file.weight(layer + "attn_kv_a_mqa", self.latent + self.turned, file.width)]
        if indexes:
            weights += self.index_weights(stem)
        if residual:
            weights.append(file.weight(layer + "attn_q_a", file.size("attention.q_lora_rank"), file.width))
        compressed, *others = p.project(x, *weights).split(*(weight.rows for weight in weights))
        latent, turned = compressed.split(self.latent, self.turned)
        k = p.join(self.norm(layer + "attn_kv_a_norm", latent), self.turn(turned), count=1)
        low = self.norm(layer + "attn_q_a_norm", others.pop()) if residual else None
        if indexes:  # the other layers use the last selection
            self.selection = self.index(stem, low, *others)
        if not low:
            return p.store(k, None, key_heads=1, state=state)
        y = p.attend(
            self.queries(layer, low),
            k,
            self.latent,
            heads=self.heads,
            key_heads=1,
            scale=file.size("attention.key_length_mla") ** -0.5,
            selection=self.selection,
            block=1,
            state=state,
        )
        to_values = file.weight(
            layer + "attn_v_b", self.heads, file.size("attention.value_length_mla"), self.latent
        )
        y = p.project_heads(y, to_values)
        p.project(y, file.weight(layer + "attn_output", file.width, y.width), into=residual)


def build(file: ModelFile, program: Program) -> None:
    GlmDsa(file, program).build()
