"""Makes llama_cpp.npz from llama.cpp's own code:  python make.py PATH/libggml-base.so

values                   weights with heavy tails, in groups of unlike sizes
error.FORMAT             the RMS error that llama.cpp's quantizer leaves on them
q2_0.blocks, .weights    random Q2_0 blocks, a format that the gguf package lacks, and what they hold
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

FORMATS = {"Q4_K": (12, "q4_K"), "Q6_K": (14, "q6_K"), "IQ4_NL": (20, "iq4_nl"), "Q2_0": (42, "q2_0")}

ggml = ctypes.CDLL(sys.argv[1])
size = ctypes.c_int64


def dequantize(blocks, count, name):
    values = np.empty(count, np.float32)
    getattr(ggml, f"dequantize_row_{name}")(blocks.ctypes, values.ctypes, size(count))
    return values


rng = np.random.default_rng(0)
stored = (rng.standard_t(5, (512, 32)) * rng.uniform(0.01, 0.04, (512, 1))).astype(np.float16).ravel()
values = stored.astype(np.float32)
arrays = {"values": stored}
for format, (type_id, name) in FORMATS.items():
    blocks = np.empty(values.size, np.uint8)
    ggml.ggml_quantize_chunk(type_id, values.ctypes, blocks.ctypes, size(0), size(1), size(values.size), None)
    arrays[f"error.{format}"] = np.sqrt(np.mean((dequantize(blocks, values.size, name) - values) ** 2))

blocks = rng.integers(0, 256, (16, 18), np.uint8)
blocks[:, :2] = rng.standard_normal((16, 1)).astype(np.float16).view(np.uint8)
arrays |= {"q2_0.blocks": blocks, "q2_0.weights": dequantize(blocks, 16 * 64, "q2_0").reshape(16, 64)}
np.savez_compressed(Path(__file__).with_name("llama_cpp.npz"), **arrays)
