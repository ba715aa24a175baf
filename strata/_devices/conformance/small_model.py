"""A model of the flagship's architecture, small and with random weights, as a case for any backend."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from strata._binding.blocks import quantize
from strata._binding.program import Weight
from strata._devices.conformance.cases import Maker
from strata._gguf import FORMATS, Pack
from strata.architectures import qwen4exp
from strata.architectures._file import ModelFile

VOCABULARY = 3500  # enough for the engine to ask a device for a shortlist
_SETTINGS = {
    "context_length": 512,
    "block_count": 2,
    "embedding_length": 128,
    "full_attention_interval": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.compress_ratios": [0, 4],
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 32,
    "attention.indexer.top_k": 128,
    "rope.dimension_count": 16,
    "expert_count": 16,
    "expert_used_count": 6,
    "expert_feed_forward_length": 64,
    "expert_shared_feed_forward_length": 64,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 32,
    "embedding_length_per_layer_input": 32,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 1,
    "ple.conv_kernel": 4,
    "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
    "ple.head_offsets": [0, 1009],
    "ple.head_vocab_sizes": [1009, 1013],
}
# Rounding can swap a row's last expert or block for the next best. With sharp routing and soft attention,
# neither matters much, while experts that an offloading backend loses still do.
_GAINS = {"ffn_gate_inp": 3.0, "attn_output": 0.3, "ffn_down_exps": 1.2}


class _RandomFile(ModelFile):
    """It makes up each tensor that the architecture asks for."""

    def __init__(self, maker: Maker) -> None:
        metadata = {f"small.{key}": value for key, value in _SETTINGS.items()}
        pack = SimpleNamespace(tensors={}, head={}, metadata=metadata, paths=[Path("small model")])
        super().__init__(cast(Pack, pack), "small")
        self.head, self._maker = "mtp.", maker

    def __contains__(self, name: str) -> bool:
        return name == "output"

    def weight(self, name: str, *shape: int | None) -> Weight:
        role = name.rpartition(".")[2]
        count, rows, columns = (1, 1, *(size or VOCABULARY for size in shape))[-3:]
        if role == "ssm_a":
            return self._maker.floats(columns, mean=-0.3, spread=0.05)
        if "norm" in role:
            return self._maker.floats(columns, mean=1, spread=0.1)
        spread = 1 if "embd" in role else _GAINS.get(role, 1) / math.sqrt(columns)
        values: Any = self._maker.rng.normal(0, spread, (count * rows, columns))
        if rows < 32 or columns % 32:
            return Weight.constant(values)
        data = quantize(values, "Q8_0").tobytes()
        return Weight(FORMATS["Q8_0"], count, rows, columns, len(data) // count, data)


def build_small_model(maker: Maker) -> None:
    qwen4exp.build(_RandomFile(maker), maker.p)
