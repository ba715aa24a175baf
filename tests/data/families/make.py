"""Makes the references for each family. Needs torch, transformers 5.27, and llama.cpp's source and libraries.

    cd tests && python -m data.families.make LLAMA_CPP_SOURCE LLAMA_CPP_LIBRARIES WORK_FOLDER [NAME...]

checkpoints.json   each model's config, and the names and shapes of its tensors
logits.npz         for prompts.json, computed in float32 and stored as float16. NAME: transformers' logits.
                   NAME.head: those of llama.cpp's MTP head. NAME.layer_head: those of the head as a
                   layer in transformers, as for GLM-5's, which llama.cpp runs without its indexer
llama_cpp.json     what llama.cpp's converter writes: metadata, and each tensor's shape and fingerprint

A name is an architecture's, with "+" and a word if there are several models of it. After adding a model,
run this, then prompts.py, then this again, each with its name. llama.cpp's GGUF files stay in the work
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
LATENT = GLM | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 48,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3},
}
SLIDING = {"sliding_window": seeded.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = SLIDING | {"head_dim": 64, "pad_token_id": None, "final_logit_softcapping": 15.0}
GEMMA4 = GEMMA | {
    "global_head_dim": 128,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    },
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
        LATENT
        | {
            "index_n_heads": 32,
            "index_head_dim": 64,
            "index_topk": seeded.INDEXER_BUDGET,
            "indexer_types": ["full", "shared", "full"],
        },
    ),
    "deepseek2": (
        "deepseek_v3",
        LATENT
        | {
            "n_routed_experts": 12,
            "scoring_func": "sigmoid",
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 1.5},
        },
    ),
    "deepseek2+flash": ("glm4_moe_lite", LATENT | {"scoring_func": "sigmoid"}),
    "gpt-oss": (
        "gpt_oss",
        SLIDING
        | {
            "head_dim": 64,
            "intermediate_size": 64,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "query_pre_attn_scalar": 64,
            "num_hidden_layers": 6,
            "layer_types": None,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4+small": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * SLIDING["layer_types"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
        },
    ),
    "minimax-m2": (
        "minimax_m2",
        {
            "head_dim": 64,
            "rotary_dim": 32,
            "intermediate_size": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "scoring_func": "sigmoid",
            "rope_parameters": PARTIAL,
        },
    ),
    "mistral3": (
        "ministral3",
        {
            "head_dim": 64,
            "pad_token_id": None,
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 32, "factor": 16.0}
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        },
    ),
}
LAYER_HEADS = ("glm-dsa", "deepseek2+flash")


def recipe(model_type, settings, folder):
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    # transformers has no MTP heads, so these are named as in the published checkpoints.
    last = {
        name.removeprefix("model.layers.2."): shape for name, shape in shapes.items() if ".layers.2." in name
    }
    if "linear_num_key_heads" in settings:
        config |= {"layer_types": settings["layer_types"], "mtp_num_hidden_layers": 1}
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in last.items()}
        shapes |= {
            f"mtp.{n}.weight": (WIDTH,) for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes["mtp.fc.weight"] = (WIDTH, 2 * WIDTH)
    elif model_type.startswith("glm"):
        config["num_nextn_predict_layers"] = 1
        last |= {f"{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
        last["eh_proj.weight"] = (WIDTH, 2 * WIDTH)
        shapes |= {f"model.layers.3.{name}": shape for name, shape in last.items()}
    return {"config": config, "shapes": shapes}


def open_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def layer_head(family, trunk, folder):
    config, tensors = seeded.load(family)
    head = {name.removeprefix("model.layers.3."): v for name, v in tensors.items() if ".layers.3." in name}
    config |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    config |= {"mlp_layer_types": ["sparse"], "layer_types": None}
    tensors = {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors["model.norm.weight"] = head["shared_head.norm.weight"]
    tensors |= {f"model.layers.0.{name}": values for name, values in head.items()}
    ids = torch.tensor(seeded.prompt(family)[None], dtype=torch.long)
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
def main(llama_cpp, libraries, work, names):
    recipes, converted = (
        json.loads((seeded.HERE / f"{n}.json").read_text()) for n in ("checkpoints", "llama_cpp")
    )
    logits = dict(np.load(seeded.HERE / "logits.npz"))
    recipes |= {name: recipe(*MODELS[name], work / "saved" / name) for name in names}
    write_json(seeded.HERE / "checkpoints.json", recipes)
    for name in names:
        folder = seeded.save(work / name, name)
        model = open_model(folder)
        ids = seeded.prompt(name)
        logits[name] = model(torch.tensor(ids[None], dtype=torch.long), use_cache=False).logits[0].numpy()
        converted[name] = llama_cpp_output(llama_cpp, folder)
        converted[name]["metadata"] = {
            k: v for k, v in converted[name]["metadata"].items() if k.startswith(seeded.architecture(name))
        }
        if name in LAYER_HEADS:
            logits[f"{name}.layer_head"] = layer_head(name, model, work / "layer_head").numpy()
        if name != "deepseek2+flash" and any("eh_proj" in tensor for tensor in converted[name]["tensors"]):
            head = build_head(llama_cpp, libraries, work / "head")
            written = subprocess.check_output([head, folder / "out.gguf", *map(str, ids)])
            trunk, logits[f"{name}.head"] = np.frombuffer(written, np.float32).reshape(2, *logits[name].shape)
            print(f"{name}: the two trunks agree within {np.abs(trunk - logits[name]).max():.1e}")
    np.savez_compressed(seeded.HERE / "logits.npz", **{k: v.astype(np.float16) for k, v in logits.items()})
    write_json(seeded.HERE / "llama_cpp.json", converted)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), sys.argv[4:] or list(MODELS))
