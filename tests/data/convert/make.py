"""Makes the references for `convert`. Needs torch, transformers 5.27 and sentencepiece.

    cd tests && python -m data.convert.make LLAMA_CPP_SOURCE

checkpoints.json   each tiny model's config, and the names and shapes that transformers saves for it
logits.npz         transformers' logits for `tiny.IDS`, computed in float32 and stored as float16
llama_cpp.json     what llama.cpp's converter writes: metadata, and each tensor's shape and fingerprint
sentencepiece/     a small SentencePiece model, the same as a tokenizer.json, and its pieces and some ids
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers
from data.convert import tiny
from data.convert.peer import llama_cpp_output, write_json
from safetensors.numpy import load_file
from transformers.tokenization_utils_base import generate_merges

COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("llama", {"intermediate_size": 96, "head_dim": 32, "rope_parameters": LLAMA3_ROPE}),
    "mixtral": ("mixtral", EXPERTS),
    "granitemoe": (
        "granitemoe",
        EXPERTS
        | {
            "tie_word_embeddings": True,
            "attention_multiplier": 0.2,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
            "hc_lowrank": 32,
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 128,
            "indexer_compress_ratio": 4,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "output_gate_type": "sigmoid",
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 32,
            "ple_layer_ids": [1],
            "ngram_vocab_size_base": 100,
            "split_ngram_parts": 16,
        },
    ),
}


def recipe(model_type, settings, folder):
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    shapes = {name: values.shape for name, values in saved.items() if values.dtype != np.int64}
    if model_type == "qwen4_exp_text":
        # As in the published checkpoint. transformers has no MTP head, so only llama.cpp checks that.
        config |= {"layer_types": settings["layer_types"], "mtp_num_hidden_layers": 1}
        shapes |= {
            name.replace("model.", "mtp.").replace("layers.1", "layers.0"): shape
            for name, shape in shapes.items()
            if name.startswith(("model.layers.1.", "model.hyper_connection_mixer."))
        }
        shapes |= {f"mtp.fc_{part}.weight": (256, 256) for part in ("embedding", "hidden")}
        shapes |= {"mtp.pre_fc_norm_embedding.weight": (256,), "mtp.pre_fc_norm_hidden.weight": (1024,)}
    integers = {name: values.tolist() for name, values in saved.items() if values.dtype == np.int64}
    return {"config": config, "shapes": shapes, "integers": integers}


def sentencepiece_references(folder):
    folder.mkdir(exist_ok=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(json.__doc__.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=420,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    texts = ["Encoding basic Python object hierarchies", "import  json\n print(obj) 鱻", "the sorted strings"]
    pieces = [[model.id_to_piece(id), model.get_score(id)] for id in range(model.vocab_size())]
    write_json(
        folder / "expected.json", {"pieces": pieces, "ids": {text: model.encode(text) for text in texts}}
    )
    ids = {text: id for id, (text, _) in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(ids, generate_merges(ids, dict(pieces)), add_bos_token=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


@torch.no_grad()
def main(llama_cpp, work):
    write_json(
        tiny.HERE / "checkpoints.json", {k: recipe(*model, work / "saved" / k) for k, model in MODELS.items()}
    )
    logits, converted = {}, {}
    for name in MODELS:
        folder = tiny.save(work / name, *tiny.load(name))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        logits[name] = model(torch.tensor([tiny.IDS]), use_cache=False).logits[0].numpy().astype(np.float16)
        converted[name] = llama_cpp_output(llama_cpp, folder)
    np.savez_compressed(tiny.HERE / "logits.npz", **logits)
    write_json(tiny.HERE / "llama_cpp.json", converted)
    sentencepiece_references(tiny.HERE / "sentencepiece")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(work))
