"""Write a random-weight stand-in for Qwen3.6-35B-A3B at Q4_K_M, with its MTP head, as one GGUF file.

Names and shapes are those that llama.cpp's converter gives the model, and each tensor has the type that
llama-quantize picks for it. The vocabulary is a byte-level placeholder. Good for speed and memory, not for
quality: routing is nearly uniform unless --skew is given, and the head's drafts are right only by chance.

    synthetic_qwen35moe.py out/qwen.gguf
    synthetic_qwen35moe.py out/small.gguf --layers 4
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from synthetic import VOCAB, Tensor, add_vocabulary, write

D, FF, EXPERTS = 2048, 512, 256
WRITE_GAIN = 0.1  # blocks add little to the residual, so routing keeps following the token


def matrix(name: str, *shape: int, type: int = Q.Q4_K, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, type, gain / math.sqrt(shape[0]))


def norm(name: str, width: int = D) -> Tensor:
    return Tensor(f"{name}.weight", (width,), Q.F32, 0.05, 1.0)


def sensitive_type(i: int, count: int) -> int:
    """Q4_K_M spends more bits on some tensors of the first and last eighth, and of every third between."""
    return Q.Q6_K if i < count // 8 or i >= 7 * count // 8 or (i - count // 8) % 3 == 2 else Q.Q4_K


def layer(i: int, blocks: int, attends: bool, popularity: np.ndarray) -> Iterator[Tensor]:
    b, sensitive = f"blk.{i}.", sensitive_type(i, blocks)
    yield from (norm(b + "attn_norm"), norm(b + "post_attention_norm"))
    if attends:
        yield from (matrix(b + "attn_q", D, 8192), matrix(b + "attn_k", D, 512))
        yield matrix(b + "attn_v", D, 512, type=sensitive)
        yield matrix(b + "attn_output", 4096, D, gain=WRITE_GAIN)
        yield from (norm(f"{b}attn_{x}_norm", 256) for x in "qk")
    else:
        yield from (matrix(b + "attn_qkv", D, 8192, type=sensitive), matrix(b + "attn_gate", D, 4096))
        yield from (matrix(b + role, D, 32) for role in ("ssm_alpha", "ssm_beta"))
        yield Tensor(b + "ssm_conv1d.weight", (4, 8192), Q.F32, 0.5)
        yield Tensor(b + "ssm_a", (32,), Q.F32, 0.1, -1.0)
        yield Tensor(b + "ssm_dt.bias", (32,), Q.F32, 1.0, -2.0)
        yield from (norm(b + "ssm_norm", 128), matrix(b + "ssm_out", 4096, D, gain=WRITE_GAIN))
    yield Tensor(b + "ffn_gate_inp.weight", (D, EXPERTS), Q.F32, popularity * 2 / math.sqrt(D))
    yield matrix(b + "ffn_gate_inp_shexp", D, type=Q.F32)
    for kind, count in (("exps", (EXPERTS,)), ("shexp", ())):
        yield matrix(f"{b}ffn_down_{kind}", FF, D, *count, type=sensitive)
        yield from (matrix(f"{b}ffn_{x}_{kind}", D, FF, *count) for x in ("gate", "up"))


def tensors(layers: int, skew: float, rng: np.random.Generator) -> Iterator[Tensor]:
    yield from (matrix("output", D, VOCAB, type=Q.Q6_K, gain=4), norm("output_norm"))
    yield Tensor("token_embd.weight", (D, VOCAB), Q.Q4_K, 1.0)
    for i in range(layers + 1):
        popularity = np.exp(skew * rng.standard_normal((EXPERTS, 1)))
        yield from layer(i, layers + 1, i % 4 == 3 or i == layers, popularity)
    yield from (norm(f"blk.{layers}.nextn.{role}") for role in ("enorm", "hnorm", "shared_head_norm"))
    yield matrix(f"blk.{layers}.nextn.eh_proj", 2 * D, D)


def make_writer(layers: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, "qwen35moe")
    numbers = {
        "block_count": layers + 1, "nextn_predict_layers": 1, "context_length": 262144, "embedding_length": D,
        "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
        "attention.value_length": 256, "expert_count": EXPERTS, "expert_used_count": 8,
        "expert_feed_forward_length": FF, "expert_shared_feed_forward_length": FF, "ssm.conv_kernel": 4,
        "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32, "ssm.inner_size": 4096,
        "full_attention_interval": 4, "rope.dimension_count": 64,
    }  # fmt: skip
    for key, number in numbers.items():
        writer.add_uint32(f"qwen35moe.{key}", number)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_name("Synthetic Qwen3.6-35B-A3B (random weights)")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    add_vocabulary(writer)
    return writer


def write_model(path: Path, *, layers: int = 40, skew: float = 0.0, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    write(make_writer(layers), path, list(tensors(layers, skew, rng)), rng)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=40, choices=range(4, 41, 4))
    parser.add_argument(
        "--skew", type=float, default=0.0, help="expert popularity spread; 0 is nearly uniform"
    )
    parser.add_argument("--seed", type=int, default=0)
    print(write_model(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
