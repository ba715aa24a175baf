"""Makes the references for each family. Needs torch, transformers 5.27, and llama.cpp's source and libraries.

    cd tests && python -m data.families.make LLAMA_CPP_SOURCE LLAMA_CPP_LIBRARIES WORK_FOLDER

checkpoints.json   each model's config, and the names and shapes of its tensors
logits.npz         for prompts.json, computed in float32 and stored as float16. NAME: transformers' logits.
                   NAME.head: those of llama.cpp's MTP head. glm-dsa.indexed_head: those of the head as a
                   layer in transformers, since llama.cpp runs it without its indexer
llama_cpp.json     what llama.cpp's converter writes: metadata, and each tensor's shape and fingerprint

After adding a model, run this, then prompts.py, then this again. llama.cpp's GGUF files stay in the work
folder, as NAME/out.gguf.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from data.convert import tiny
from data.convert.peer import llama_cpp_output, write_json
from data.families import seeded
from safetensors.numpy import load_file

WIDTH = 128
COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 128}
PARTIAL = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 3, "norm_topk_prob": True}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": PARTIAL,
}
SECTIONS = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
GLM = EXPERTS | {
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
MODELS = {
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}),
    "qwen3moe": (
        "qwen3_moe",
        QWEN_EXPERTS
        | {
            "head_dim": 64,
            "rope_parameters": YARN | {"beta_fast": 8.0, "attention_factor": 1.3, "truncate": False},
        },
    ),
    "qwen3next": ("qwen3_next", HYBRID | SHARED),
    "qwen35": ("qwen3_5_text", HYBRID | {"rope_parameters": PARTIAL | SECTIONS}),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | SHARED | {"rope_parameters": PARTIAL | YARN | SECTIONS}),
    "glm4moe": (
        "glm4_moe",
        GLM | {"head_dim": 64, "rope_parameters": PARTIAL, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm-dsa": (
        "glm_moe_dsa",
        GLM
        | {
            "num_key_value_heads": 4,
            "q_lora_rank": 96,
            "kv_lora_rank": 64,
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 64,
            "v_head_dim": 48,
            "index_n_heads": 32,
            "index_head_dim": 64,
            "index_topk": seeded.INDEXER_BUDGET,
            "indexer_types": ["full", "shared", "full"],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e3},
        },
    ),
}


def recipe(model_type, settings, folder):
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    # transformers has no MTP heads, so these are named as in the published checkpoints.
    last = {
        name.removeprefix("model.layers.2."): shape for name, shape in shapes.items() if ".layers.2." in name
    }
    if "layer_types" in settings:
        config |= {"layer_types": settings["layer_types"], "mtp_num_hidden_layers": 1}
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in last.items()}
        shapes |= {
            f"mtp.{n}.weight": (WIDTH,) for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes["mtp.fc.weight"] = (WIDTH, 2 * WIDTH)
    elif "n_routed_experts" in settings:
        config["num_nextn_predict_layers"] = 1
        last |= {f"{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
        last["eh_proj.weight"] = (WIDTH, 2 * WIDTH)
        shapes |= {f"model.layers.3.{name}": shape for name, shape in last.items()}
    return {"config": config, "shapes": shapes}


def open_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def indexed_head(trunk, folder):
    config, tensors = seeded.load("glm-dsa")
    head = {name.removeprefix("model.layers.3."): v for name, v in tensors.items() if ".layers.3." in name}
    config |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    config |= {"mlp_layer_types": None, "layer_types": None}
    tensors = {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors["model.norm.weight"] = head["shared_head.norm.weight"]
    tensors |= {f"model.layers.0.{name}": values for name, values in head.items()}
    ids = torch.tensor(seeded.prompt("glm-dsa")[None], dtype=torch.long)
    before = torch.nn.functional.pad(trunk.model(ids, use_cache=False).last_hidden_state, (0, 0, 1, -1))
    normed = [
        torch.rms_norm(x, [WIDTH], torch.tensor(head[f"{norm}.weight"]), config["rms_norm_eps"])
        for x, norm in ((trunk.model.embed_tokens(ids), "enorm"), (before, "hnorm"))
    ]
    slots = torch.cat(normed, -1) @ torch.tensor(head["eh_proj.weight"]).T
    return open_model(tiny.save(folder, config, tensors, dtype="F32"))(
        inputs_embeds=slots, use_cache=False
    ).logits[0]


def build_head(llama_cpp, libraries, program):
    includes = [f"-I{llama_cpp / folder}" for folder in ("include", "ggml/include")]
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(["c++", seeded.HERE / "head.cpp", *includes, *link, "-o", program], check=True)
    return program


@torch.no_grad()
def main(llama_cpp, libraries, work):
    recipes = {name: recipe(*model, work / "saved" / name) for name, model in MODELS.items()}
    write_json(seeded.HERE / "checkpoints.json", recipes)
    head, logits, converted = build_head(llama_cpp, libraries, work / "head"), {}, {}
    for name in MODELS:
        folder = seeded.save(work / name, name)
        model, ids = open_model(folder), seeded.prompt(name)
        logits[name] = model(torch.tensor(ids[None], dtype=torch.long), use_cache=False).logits[0].numpy()
        converted[name] = llama_cpp_output(llama_cpp, folder)
        converted[name]["metadata"] = {
            k: v for k, v in converted[name]["metadata"].items() if k.startswith(name)
        }
        if any("eh_proj" in tensor for tensor in converted[name]["tensors"]):
            written = subprocess.check_output([head, folder / "out.gguf", *map(str, ids)])
            trunk, logits[f"{name}.head"] = np.frombuffer(written, np.float32).reshape(2, *logits[name].shape)
            print(f"{name}: the two trunks agree within {np.abs(trunk - logits[name]).max():.1e}")
        if name == "glm-dsa":
            logits[f"{name}.indexed_head"] = indexed_head(model, work / "indexed_head").numpy()
    np.savez_compressed(seeded.HERE / "logits.npz", **{k: v.astype(np.float16) for k, v in logits.items()})
    write_json(seeded.HERE / "llama_cpp.json", converted)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
