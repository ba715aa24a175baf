"""Writes GGUF files of random weights, as fast as the disk takes them. Good for speed, not for quality."""

import itertools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from numpy.typing import NDArray

Q2_0 = 42  # unknown to gguf 0.19
BLOCK = {int(k): v for k, v in gguf.GGML_QUANT_SIZES.items()} | {Q2_0: (64, 18)}  # weights, bytes
VOCAB = 248320
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # GGUF order: the contiguous axis first
    type: int
    std: float | NDArray[np.float64]  # an array gives one value per row (float types only)
    mean: float = 0.0

    @property
    def nbytes(self) -> int:
        weights, size = BLOCK[self.type]
        return math.prod(self.shape) // weights * size


@cache
def block_pool(kind: int, std: float) -> NDArray[np.uint8]:
    """Random blocks of a quantized type whose weights have mean 0 and the given deviation."""
    blocks = np.random.default_rng(int(kind)).integers(0, 256, (4096, BLOCK[kind][1]), np.uint8)
    if kind == Q.MXFP4:  # its scale is a power of two, so the deviation is only roughly met
        blocks[:, 0] = 127  # the exponent of 1
        blocks[:, 0] = 127 + round(math.log2(std / gguf.dequantize(blocks, Q.MXFP4).std()))
        return blocks
    blocks[blocks == 128] = 0  # quantizers never emit the int8 code -128
    # The fp16 fields: a scale, and for Q4_K and Q5_K an offset that centres the codes.
    fields = np.array([1, 7.5] if kind == Q.Q4_K else [1, 15.5] if kind == Q.Q5_K else [1.0])
    start = 208 if kind == Q.Q6_K else 0

    def scaled(scale: float) -> NDArray[np.uint8]:
        blocks[:, start : start + 2 * len(fields)] = (fields * scale).astype("<f2").view(np.uint8)
        return blocks.copy()

    unit = np.arange(-1, 3) if kind == Q2_0 else gguf.dequantize(scaled(1.0), Q(kind))
    scale = std / math.sqrt(np.mean(np.square(unit)))
    return np.concatenate([scaled(scale), scaled(-scale)])


def fill(path: Path, offset: int, tensor: Tensor, rng: np.random.Generator) -> None:
    weights, size = BLOCK[tensor.type]
    with path.open("r+b") as file:
        file.seek(offset)
        if weights == 1:
            values = rng.standard_normal(tensor.shape[::-1], np.float32) * tensor.std + tensor.mean
            file.write(gguf.quantize(values.astype(np.float32), Q(tensor.type)).tobytes())
            return
        pool, step = block_pool(tensor.type, float(tensor.std)), (4 << 20) // size
        for left in range(tensor.nbytes // size, 0, -step):
            file.write(pool.take(rng.integers(len(pool), size=min(left, step)), axis=0).data)


def add_vocabulary(writer: gguf.GGUFWriter, size: int = VOCAB) -> None:
    first = size - 276  # of the special tokens, as in Qwen's
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in (*printable, *range(256, 324))] + ["ĠĠ"]
    tokens += [f"Ġw{i}" for i in range(len(tokens), size)]
    tokens[first : first + 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens[first + 9 : first + 12] = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token.startswith("<|") else 1 for token in tokens])
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(first + 2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def lay_out(writer: gguf.GGUFWriter, path: Path, tensors: list[Tensor]) -> list[int]:
    """Write a shard's header, extend the file to its full size and return the data offsets."""
    for t in tensors:  # any dtype but uint8 makes the writer take the shape as given
        writer.add_tensor_info(t.name, t.shape[::-1], np.dtype("f4"), t.nbytes, cast(Q, t.type))
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    sizes = [path.stat().st_size, *(t.nbytes for t in tensors)]
    *offsets, end = itertools.accumulate(writer.ggml_pad(n, 32) for n in sizes)
    os.truncate(path, end)
    return offsets


def write(
    writer: gguf.GGUFWriter, path: Path, tensors: list[Tensor], rng: np.random.Generator | None
) -> None:
    """Without `rng`, the weights are left as a hole, which reads as zeros."""
    path.parent.mkdir(parents=True, exist_ok=True)
    offsets = lay_out(writer, path, tensors)
    if rng:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, itertools.repeat(path), offsets, tensors, rng.spawn(len(tensors))))
