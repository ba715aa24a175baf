"""Writes a vision tower of random weights, with the shape of Flash-Next's."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from synthetic import Tensor, write

LAYERS, WIDTH, HIDDEN, HEADS = 27, 1152, 4304, 16
PATCH, SIDE, MERGE = 16, 48, 2


def linear(name: str, columns: int, rows: int) -> list[Tensor]:
    return [
        Tensor(f"{name}.weight", (columns, rows), Q.F16, columns**-0.5),
        Tensor(f"{name}.bias", (rows,), Q.F32, 0.02),
    ]


def norm(name: str) -> list[Tensor]:
    return [Tensor(f"{name}.weight", (WIDTH,), Q.F32, 0.02, 1), Tensor(f"{name}.bias", (WIDTH,), Q.F32, 0.02)]


def write_tower(path: Path, model_width: int, layers: int = LAYERS) -> Path:
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    sizes = {
        "block_count": layers,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "patch_size": PATCH,
        "image_size": SIDE * PATCH,
        "spatial_merge_size": MERGE,
        "projection_dim": model_width,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    tensors = [
        *(Tensor(f"v.patch_embd.weight{end}", (PATCH, PATCH, 3, WIDTH), Q.F16, 0.02) for end in ("", ".1")),
        Tensor("v.patch_embd.bias", (WIDTH,), Q.F32, 0.02),
        Tensor("v.position_embd.weight", (WIDTH, SIDE**2), Q.F32, 0.02),
    ]
    for layer in (f"v.blk.{i}." for i in range(layers)):
        tensors += norm(layer + "ln1") + linear(layer + "attn_qkv", WIDTH, 3 * WIDTH)
        tensors += linear(layer + "attn_out", WIDTH, WIDTH) + norm(layer + "ln2")
        tensors += linear(layer + "ffn_up", WIDTH, HIDDEN) + linear(layer + "ffn_down", HIDDEN, WIDTH)
    joined = WIDTH * MERGE**2
    tensors += norm("v.post_ln") + linear("mm.0", joined, joined) + linear("mm.2", joined, model_width)
    write(writer, path, tensors, np.random.default_rng(0))
    return path
