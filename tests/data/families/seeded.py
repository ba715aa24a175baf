"""A small seeded checkpoint of each family, from `checkpoints.json`, with weights drawn from their names."""

import json
from pathlib import Path

import numpy as np
from data.convert import tiny

HERE = Path(__file__).parent
LENGTH = 150  # of a prompt
INDEXER_BUDGET = 48
WINDOW = 20  # so short that the prompt leaves a page of it behind

# These make attention, routing and predictions as sharp as a trained model's, so that a fault shows.
GAINS = {"lm_head": 4, "embed_tokens": 8, "q_proj": 4, "q_b_proj": 4, "q_norm": 4, "o_proj": 2}
GAINS |= {"mlp.gate.weight": 2, "down_proj": 2, "correction_bias": 0.25}
GAINS |= {"router.weight": 2, "router.proj": 24, "block_sparse_moe.gate": 2, "sinks": 4}
# Gemma's embeddings grow by the root of their width and are tied, and Gemma 4 does not scale its attention.
GEMMA_GAINS = {"embed_tokens": 0.25, "model.norm": 24}
GEMMA4_GAINS = GEMMA_GAINS | {"q_norm": 0.5}
GPT_OSS_GAINS = {"gate_up_proj": 8, "down_proj": 0.25}  # so that its SwiGLU reaches the limit


def architecture(name):
    return name.partition("+")[0]


def weights(name, shape, config):
    kind = config["model_type"]
    gains = GAINS | {"gemma3_text": GEMMA_GAINS, "gemma4_text": GEMMA4_GAINS, "gpt_oss": GPT_OSS_GAINS}.get(
        kind, {}
    )
    values = tiny.weights(name, shape) * np.float32(next((g for n, g in gains.items() if n in name), 1))
    if name.endswith(("layer_scalar", "per_expert_scale")):
        return 1 + values / 2
    adds_one = "linear_num_key_heads" in config or kind == "gemma3_text"  # their norms multiply by 1 + w
    return values - np.float32(adds_one and "norm" in name and "linear_attn" not in name)


def load(name):
    """The config and tensors of a checkpoint."""
    recipe = json.loads((HERE / "checkpoints.json").read_text())[name]
    config = recipe["config"]
    return config, {key: weights(key, shape, config) for key, shape in recipe["shapes"].items()}


def prompt(name):
    """A family that prompts.py has not seen yet has any tokens."""
    return np.int32(json.loads((HERE / "prompts.json").read_text()).get(name, range(LENGTH)))


def save(folder, name):
    return tiny.save(folder, *load(name), dtype="F32")
