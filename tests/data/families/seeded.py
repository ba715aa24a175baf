"""A small seeded checkpoint of each family, from `checkpoints.json`, with weights drawn from their names."""

import json
from pathlib import Path

import numpy as np
from data.convert import tiny

HERE = Path(__file__).parent
LENGTH = 150  # of a prompt
INDEXER_BUDGET = 48

# These make attention, routing and predictions as sharp as a trained model's, so that a fault shows.
GAINS = {"lm_head": 4, "embed_tokens": 8, "q_proj": 4, "q_b_proj": 4, "q_norm": 4, "o_proj": 2}
GAINS |= {"mlp.gate.weight": 2, "down_proj": 2, "correction_bias": 0.25}


def weights(name, shape, *, adds_one):
    """`adds_one`: the family's norms multiply by 1 + w."""
    values = tiny.weights(name, shape) * np.float32(next((g for n, g in GAINS.items() if n in name), 1))
    return values - np.float32(adds_one and "norm" in name and "linear_attn" not in name)


def load(name):
    """The config and tensors of a checkpoint."""
    recipe = json.loads((HERE / "checkpoints.json").read_text())[name]
    adds_one = "linear_num_key_heads" in recipe["config"]
    return recipe["config"], {
        k: weights(k, shape, adds_one=adds_one) for k, shape in recipe["shapes"].items()
    }


def prompt(name):
    """A family that prompts.py has not seen yet has any tokens."""
    return np.int32(json.loads((HERE / "prompts.json").read_text()).get(name, range(LENGTH)))


def save(folder, name):
    return tiny.save(folder, *load(name), dtype="F32")
