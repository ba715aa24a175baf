"""Builds tiny Hugging Face checkpoints from `checkpoints.json`, with weights drawn from their names."""

import json
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
VOCABULARY = 288
END = 258
IDS = [END if position == 17 else position * position * 37 % 256 for position in range(40)]
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def noise(name, shape):
    """RandomState's stream is frozen, unlike Generator's."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)


def weights(name, shape):
    """Exact in BF16, and of a size that lets every tensor move the logits."""
    values = noise(name, shape)
    if "norm" in name:
        values = 0.6 + 0.4 * values
    elif len(shape) > 1:
        values *= np.float32((3 / shape[-1]) ** 0.5)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def fingerprint(values):
    """A number that changes if any value does, or moves."""
    return float(np.dot(values.ravel().astype(np.float64), noise("fingerprint", values.size)))


def load(name):
    """The config and tensors of a checkpoint."""
    recipe = json.loads((HERE / "checkpoints.json").read_text())[name]
    tensors = {key: weights(key, shape) for key, shape in recipe["shapes"].items()}
    return recipe["config"], tensors | {key: np.array(v, np.int64) for key, v in recipe["integers"].items()}


def save_safetensors(path, tensors, dtype="BF16"):
    """An array of int8 holds FP8's codes."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        kind = {"int64": "I64", "uint8": "U8", "int8": "F8_E4M3"}.get(values.dtype.name, dtype)
        if kind == "BF16":
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        elif kind == "F16":
            values = values.astype(np.float16)
        header[name] = {
            "dtype": kind,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + values.nbytes],
        }
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def save_tokenizer(folder):
    alphabet = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": QWEN35}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "added_tokens": [
            {"id": id, "content": text, "special": text != "<think>", **flags}
            for id, text in enumerate(("<|end|>", "<|start|>", "<think>"), END)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {text: id for id, text in enumerate([*alphabet, "ab", "Ġab"])},
            "merges": [["a", "b"], ["Ġ", "ab"]],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save(folder, config, tensors, *, shards=1, dtype="BF16"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    if shards == 1:
        save_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_safetensors(folder / file, {k: v for k, v in tensors.items() if places[k] == file}, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
