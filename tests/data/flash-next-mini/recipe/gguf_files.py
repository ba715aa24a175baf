"""The checkpoint and the GGUF files."""

import json
import runpy
import sys

import torch
from safetensors.torch import load_file, save_file

from recipe.config import BLOCK, CONFIG, LAYERS, NAME, NGRAMS, TABLE, TABLE_SHARDS


def convert(llama_cpp, *argv):
    """Run llama.cpp's converter. It identifies pre-tokenizers by a hash of their output, and ours is new to it."""
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen35"
    sys.argv = [str(llama_cpp / "convert_hf_to_gguf.py"), *map(str, argv)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def export(args):
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    import gguf

    q8 = gguf.GGMLQuantizationType.Q8_0
    weights = {}
    for name, w in load_file(args.work / "trained.safetensors").items():
        w = w.float() if w.is_floating_point() else w
        # Round now what the converter will quantise, so that the checkpoint and the GGUF hold equal values.
        if (
            w.ndim > 1
            and w.shape[-1] % 32 == 0
            and not name.endswith(("mlp.gate.weight", "shared_expert_gate.weight"))
        ):
            w = torch.from_numpy(gguf.dequantize(gguf.quantize(w.numpy(), q8), q8))
        weights[name] = w
    for i, shard in enumerate(weights.pop(TABLE).chunk(TABLE_SHARDS)):
        weights[f"{NGRAMS}ngram_embedding.shard_{i}.weight"] = shard.clone()
    checkpoint = args.work / "hf"
    save_file(weights, checkpoint / "model.safetensors", metadata={"format": "pt"})
    (checkpoint / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")

    common = [checkpoint, "--model-name", NAME, "--outfile"]
    convert(args.llama_cpp, *common, args.work / f"{NAME}-Q8_0.gguf", "--outtype", "q8_0")
    convert(args.llama_cpp, *common, args.work / f"{NAME}-F32.gguf", "--outtype", "f32")
    convert(args.llama_cpp, *common, args.work / f"mtp-{NAME}-Q8_0.gguf", "--outtype", "q8_0", "--mtp")
    ratios = (
        gguf.GGUFReader(args.work / f"{NAME}-Q8_0.gguf")
        .fields["qwen4exp.attention.compress_ratios"]
        .contents()
    )
    assert ratios[LAYERS - 1] == BLOCK, (
        "the QSA layer was written as dense: see the note on transformers versions"
    )
