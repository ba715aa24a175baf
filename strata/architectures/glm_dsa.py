"""GLM-5 to 5.2: `deepseek2`, attending only to the tokens that an indexer picks."""

import numpy as np

from strata._binding.program import Program, Value, Weight
from strata.architectures._decoder import index_of
from strata.architectures._file import ModelFile
from strata.architectures.deepseek2 import Deepseek2

_GLM_5_2_CONTEXT = 1 << 20
_INDEXER_EPSILON = 1e-6  # fixed in the model's code, so no file has a key for it


class GlmDsa(Deepseek2):
    def __init__(self, file: ModelFile, p: Program) -> None:
        super().__init__(file, p)
        self.selection: Value | None = None
        # Early files do not say which layers have an indexer, and GLM-5.2 is known by its longer context.
        # It has one in its first two layers and then in every fourth. Earlier models have one in each.
        in_each = file.size("context_length") < _GLM_5_2_CONTEXT
        usual = [in_each or i < 2 or i % 4 == 2 for i in range(file.layers)]
        self.indexes = file.integers("attention.indexer.types", list(usual), least=file.layers)
        if not self.indexes[0]:
            file.refuse("its first layer has no indexer, and no earlier one to take a selection from")

    def index_weights(self, layer: str) -> list[Weight]:
        """The matrices that give the indexer its key, and each of its heads a share."""
        file = self.file
        stem = layer + "indexer."
        if not (stem + "proj" in file if layer == file.head else self.indexes[index_of(layer)]):
            file.ignore(stem)
            return []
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

    def select(self, layer: str, low: Value | None, products: list[Value]) -> Value | None:
        if products:  # the other layers use the last selection
            self.selection = self.index(layer + "indexer.", low, *products)
        return self.selection


def build(file: ModelFile, program: Program) -> None:
    GlmDsa(file, program).build()
