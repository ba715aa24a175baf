"""Write a random-weight stand-in for gpt-oss-120b, with MXFP4 experts, as one GGUF file of 63 GB.

Names and shapes are llama.cpp's, with Q8_0 for the rest. The vocabulary is a byte-level placeholder. Good for
speed and memory, not for quality: routing is nearly uniform unless --skew is given.

    synthetic_gpt_oss.py out/gpt-oss.gguf
    synthetic_gpt_oss.py out/small.gguf --layers 2
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from synthetic import Tensor, add_vocabulary, write

from strata._gguf import open_pack

D, FF, EXPERTS, USED, VOCAB = 2880, 2880, 128, 4, 201088
HEADS, KV_HEADS, HEAD = 64, 8, 64
WRITE_GAIN = 0.1  # blocks add little to the residual, so routing keeps following the token


def matrix(name: str, *shape: int, type: int = Q.Q8_0, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, type, gain / math.sqrt(shape[0]))


def with_bias(name: str, *shape: int, type: int = Q.Q8_0, gain: float = 1.0) -> tuple[Tensor, Tensor]:
    return matrix(name, *shape, type=type, gain=gain), Tensor(f"{name}.bias", shape[1:], Q.F32, 0.02 * gain)


def norm(name: str) -> Tensor:
    return Tensor(f"{name}.weight", (D,), Q.F32, 0.05, 1.0)


def layer(b: str, popularity: np.ndarray) -> Iterator[Tensor]:
    yield from (norm(b + "attn_norm"), norm(b + "post_attention_norm"))
    for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        yield from with_bias(f"{b}attn_{part}", D, heads * HEAD)
    yield from with_bias(b + "attn_output", HEADS * HEAD, D, gain=WRITE_GAIN)
    yield Tensor(b + "attn_sinks.weight", (HEADS,), Q.F32, 1.0)
    yield Tensor(b + "ffn_gate_inp.weight", (D, EXPERTS), Q.F32, popularity * 2 / math.sqrt(D))
    yield Tensor(b + "ffn_gate_inp.bias", (EXPERTS,), Q.F32, 0.02)
    yield from with_bias(b + "ffn_down_exps", FF, D, EXPERTS, type=Q.MXFP4, gain=WRITE_GAIN)
    for part in ("gate", "up"):
        yield from with_bias(f"{b}ffn_{part}_exps", D, FF, EXPERTS, type=Q.MXFP4)


def tensors(layers: int, skew: float, rng: np.random.Generator) -> Iterator[Tensor]:
    yield from (matrix("output", D, VOCAB, gain=4), norm("output_norm"))
    yield Tensor("token_embd.weight", (D, VOCAB), Q.Q8_0, 1.0)
    for i in range(layers):
        yield from layer(f"blk.{i}.", np.exp(skew * rng.standard_normal((EXPERTS, 1))))


def make_writer(layers: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, "gpt-oss")
    numbers = {
        "block_count": layers, "context_length": 131072, "embedding_length": D, "feed_forward_length": FF,
        "attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.key_length": HEAD,
        "attention.value_length": HEAD, "attention.sliding_window": 128, "expert_count": EXPERTS,
        "expert_used_count": USED, "expert_feed_forward_length": FF,
    }  # fmt: skip
    for key, number in numbers.items():
        writer.add_uint32(f"gpt-oss.{key}", number)
    writer.add_rope_freq_base(150000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_name("Synthetic gpt-oss-120b (random weights)")
    add_vocabulary(writer, VOCAB)
    return writer


def write_model(path: Path, *, layers: int = 36, skew: float = 0.0, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    write(make_writer(layers), path, list(tensors(layers, skew, rng)), rng)
    return path


def bytes_per_token(path: Path) -> float:
    """The weights that one decode step must read."""
    return sum(
        tensor.nbytes * (USED / EXPERTS if "_exps" in name else 1)
        for name, tensor in open_pack(path).tensors.items()
        if name != "token_embd.weight"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=36, choices=range(2, 37, 2))
    parser.add_argument(
        "--skew", type=float, default=0.0, help="expert popularity spread; 0 is nearly uniform"
    )
    parser.add_argument("--seed", type=int, default=0)
    print(write_model(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
