"""Write a random-weight stand-in for Qwen3.8-Flash-Next GSQ-RCO IQ3_S (two GGUF shards).

Names, shapes, model metadata, each layer's expert types and the tensor count and bytes of every
type equal the published file's. Which layer gets which dense type is a fit to those totals, and
the vocabulary is a byte-level placeholder. Good for speed and memory, not for quality.

    synthetic_flash_next.py out/flash                      # 54.8 GB and a 28.8 GB hole
    synthetic_flash_next.py out/small --layers 4 --ple-rows 1000 --fill-ple

Routing is nearly uniform, the worst case for an expert cache. With --skew 0.5 a per-layer LRU of
128 experts hits about 80%, as reported for the real model, but a third of the experts go unused,
which flatters prefill. An MTP head of the published sidecar's shapes, at Q8_0, is
written beside the shards.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import GGUFValueType as V
from synthetic import Q2_0, VOCAB, Tensor, add_vocabulary, write

D, WIDE, RANK, FF, EXPERTS = 2560, 10240, 320, 640, 512
WRITE_GAIN = 0.1  # blocks add little to the residual, so routing keeps following the token

LETTER = {"2": Q.IQ2_S, "x": Q.IQ3_XXS, "3": Q.IQ3_S, "i": Q.IQ4_XS, "n": Q.IQ4_NL, "q": Q2_0,
          "4": Q.Q4_K, "5": Q.Q5_K, "6": Q.Q6_K, "8": Q.Q8_0}  # fmt: skip
GATE_UP = "x222222x2222x2x2x3x2x3x2232333xx2x232xx23xxx33xi"
MIX = {  # one letter for each layer that has the tensor
    "ffn_gate_exps": GATE_UP,
    "ffn_up_exps": GATE_UP,
    "ffn_down_exps": "".join("nq"[i in (1, 8, 10, 12, 13, 20, 21, 30, 36)] for i in range(48)),
    "ffn_gate_shexp": "4i65" + "4" * 20 + "i" * 13 + "6" * 11,
    "ffn_up_shexp": "i465" + "4" * 8 + "i" * 5 + "55" + "6" * 29,
    "ffn_down_shexp": "n" * 47 + "8",
    "attn_qkv": "654i" + "4" + "5" * 4 + "i" * 4 + "6" * 23,
    "attn_gate": "46i5" + "5" * 11 + "ii" + "6" * 19,
    "ssm_out": "645" + "4" + "5" * 8 + "6" * 24,
    "attn_q": "i45ii" + "6" * 7,
    "attn_k": "6" + "i" * 11,
    "attn_v": "6" * 8 + "5" * 4,
    "attn_output": "4" * 11 + "6",
}


class Tensors:
    """Lists tensors. `letters` gives each quantized role its types, in the order of the layers."""

    def __init__(self, letters: dict[str, Iterator[str]], skew: float, rng: np.random.Generator) -> None:
        self.letters, self.skew, self.rng = letters, skew, rng

    def matrix(self, stem: str, role: str, *shape: int, gain: float = 1.0) -> Tensor:
        kind = LETTER[next(self.letters[role])] if role in self.letters else Q.BF16
        return Tensor(f"{stem}{role}.weight", shape, kind, gain / math.sqrt(shape[0]))

    def mixer(self, stem: str) -> list[Tensor]:
        return [
            norm(stem, "norm", WIDE),
            self.matrix(stem, "down", WIDE, RANK),
            self.matrix(stem, "up", RANK, WIDE),
        ]

    def layer(self, i: int, attends: bool) -> Iterator[Tensor]:
        b, matrix = f"blk.{i}.", self.matrix
        for stem in (b + "hc_attn_", b + "hc_ffn_"):
            yield from [*self.mixer(stem), matrix(stem, "inject", WIDE, 4)]
        if attends:
            yield matrix(b, "attn_q", D, 12288)
            yield from (matrix(b, role, D, 512) for role in ("attn_k", "attn_v", "indexer.q_proj"))
            yield matrix(b, "indexer.k_proj", D, 128)
            yield matrix(b, "attn_output", 6144, D, gain=WRITE_GAIN)
            yield from (norm(b, f"attn_{x}_norm", 256) for x in "qk")
            yield from (norm(b, f"indexer.{x}_norm", 128) for x in "qk")
        else:
            yield from (matrix(b, "attn_qkv", D, WIDE), matrix(b, "attn_gate", D, 6144))
            yield from (matrix(b, role, D, 48) for role in ("ssm_alpha", "ssm_beta"))
            yield Tensor(b + "ssm_conv1d.weight", (4, WIDE), Q.F32, 0.5)
            yield Tensor(b + "ssm_a", (48,), Q.F32, 0.1, -1.0)
            yield Tensor(b + "ssm_dt.bias", (48,), Q.F32, 1.0, -2.0)
            yield from (norm(b, "ssm_norm", 128), matrix(b, "ssm_out", 6144, D, gain=WRITE_GAIN))
        if i == 1:
            yield from (matrix(b, "ple_key", D, WIDE), matrix(b, "ple_value", D, D))
            yield from (norm(b, f"ple_norm_{x}", WIDE) for x in ("key", "query", "conv"))
            yield Tensor(b + "ple_conv1d.weight", (4, WIDE), Q.F16, 0.05)
        popularity = np.exp(self.skew * self.rng.standard_normal((EXPERTS, 1)))
        yield Tensor(b + "ffn_gate_inp.weight", (D, EXPERTS), Q.BF16, popularity * 2 / math.sqrt(D))
        yield matrix(b, "ffn_gate_inp_shexp", D)
        for kind, count in (("exps", (EXPERTS,)), ("shexp", ())):
            yield matrix(b, f"ffn_down_{kind}", FF, D, *count)
            yield from (matrix(b, f"ffn_{x}_{kind}", D, FF, *count) for x in ("gate", "up"))

    def trunk(self, layers: int) -> Iterator[Tensor]:
        yield Tensor("output.weight", (D, VOCAB), Q.Q6_K, 4 / math.sqrt(D))
        yield from self.mixer("output_hc_")
        yield Tensor("token_embd.weight", (D, VOCAB), Q.IQ4_XS, 1.0)
        for i in range(layers):
            yield from self.layer(i, attends=i % 4 == 3)

    def head(self, i: int) -> Iterator[Tensor]:
        stem = f"blk.{i}.nextn."
        yield from (norm(stem, "enorm", D), norm(stem, "hnorm", WIDE), self.matrix(stem, "eh_proj", 2 * D, D))
        yield from (*self.mixer(stem + "hc_head_"), *self.layer(i, attends=True))


def norm(stem: str, role: str, width: int) -> Tensor:
    return Tensor(f"{stem}{role}.weight", (width,), Q.F32, 0.05, 1.0)


def add_model_metadata(writer: gguf.GGUFWriter, layers: int, heads: list[int]) -> None:
    numbers = {
        "block_count": layers, "context_length": 262144, "embedding_length": D,
        "attention.head_count": 24, "attention.head_count_kv": 2, "attention.key_length": 256,
        "attention.value_length": 256, "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128, "attention.indexer.top_k": 2048,
        "expert_count": EXPERTS, "expert_used_count": 10, "expert_feed_forward_length": FF,
        "expert_shared_feed_forward_length": FF, "ssm.conv_kernel": 4, "ssm.state_size": 128,
        "ssm.group_count": 16, "ssm.time_step_rank": 48, "ssm.inner_size": 6144,
        "full_attention_interval": 4, "rope.dimension_count": 64, "hyper_connection.count": 4,
        "hyper_connection.low_rank": RANK, "ple.ngram_size": 3, "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4, "ple.eos_token_id": 248044, "ple.image_token_id": 248056,
        "embedding_length_per_layer_input": 160,
    }  # fmt: skip
    arrays = {
        "rope.dimension_sections": (V.INT32, [11, 11, 10, 0]),
        "attention.compress_ratios": (V.INT32, [4 * (i % 4 == 3) for i in range(layers)]),
        "ple.layers": (V.INT32, [1]),
        "ple.layer_multipliers": (V.UINT64, [23703573157769, 20109073645365, 8052911324071]),
        "ple.head_offsets": (V.UINT64, [0, *itertools.accumulate(heads[:-1])]),
        "ple.head_vocab_sizes": (V.UINT64, heads),
    }
    for key, number in numbers.items():
        writer.add_uint32(f"qwen4exp.{key}", number)
    for key, (kind, values) in arrays.items():
        writer.add_key_value(f"qwen4exp.{key}", values, V.ARRAY, kind)
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_name("Synthetic Flash-Next (random weights)")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_IQ3_S)


def write_model(
    stem: Path,
    *,
    layers: int = 48,
    ple_rows: int = 1_000_000,
    fill: bool = True,
    fill_ple: bool = True,
    skew: float = 0.0,
    seed: int = 0,
) -> Path:
    """Returns the first shard. Without `fill`, every weight is a hole in its file."""
    rng = np.random.default_rng(seed)
    primes = (n for n in itertools.count(max(ple_rows, 2)) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    heads = list(itertools.islice(primes, 16))
    table = Tensor("per_layer_token_embd.weight", (160, -(-sum(heads) // 128) * 128), Q.IQ4_NL, 0.3)
    shards = [
        list(Tensors({role: iter(text) for role, text in MIX.items()}, skew, rng).trunk(layers)),
        [table],
    ]
    paths = [Path(f"{stem}-{number:05}-of-00002.gguf") for number in (1, 2)]
    for number, tensors in enumerate(shards):
        writer = gguf.GGUFWriter(None, "qwen4exp")
        if number == 0:
            add_model_metadata(writer, layers, heads)
            add_vocabulary(writer)
        else:
            writer.kv_data[0].clear()  # the published second shard has only the split keys
        writer.add_uint16("split.no", number)
        writer.add_uint16("split.count", 2)
        writer.add_int32("split.tensors.count", sum(map(len, shards)))
        write(writer, paths[number], tensors, rng if fill and (number == 0 or fill_ple) else None)

    writer = gguf.GGUFWriter(None, "qwen4exp")
    add_model_metadata(writer, layers + 1, heads)
    writer.add_uint32("qwen4exp.nextn_predict_layers", 1)
    eights: dict[str, Iterator[str]] = dict.fromkeys(
        [*MIX, "down", "up", "inject", "eh_proj"], itertools.repeat("8")
    )
    head = list(Tensors(eights, skew, rng).head(layers))
    write(writer, stem.with_name(f"mtp-{stem.name}.gguf"), head, rng if fill else None)
    return paths[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("stem", type=Path, help="writes STEM-0000N-of-00002.gguf and mtp-STEM.gguf")
    add("--layers", type=int, default=48, choices=range(4, 49, 4))
    add("--ple-rows", type=int, default=20_000_000, help="least rows for each of the 16 hash heads")
    add("--fill-ple", action="store_true", help="random PLE rows instead of a hole (zeros)")
    add("--skew", type=float, default=0.0, help="expert popularity spread; 0 is nearly uniform")
    add("--seed", type=int, default=0)
    print(write_model(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
