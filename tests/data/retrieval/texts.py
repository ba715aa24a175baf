"""The texts of the references, and small seeded checkpoints laid out as Qwen3-Embedding and its reranker."""

import json
from pathlib import Path

from data.convert import tiny
from data.families import seeded

HERE = Path(__file__).parent
EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "about how long is the notice period?"
LONG = " ".join(f"Clause {n} says that the tenant pays {n * 37} euros for the garden." for n in range(60))
DOCUMENTS = [
    "Either party may end this lease with three months' notice.",
    "about the rent: it is 900 EUR, due on the first of each month.",
    "Notice must be given in writing.",
    "The probation period lasts six months",
    "Die Kündigungsfrist beträgt drei Monate zum Quartalsende.",
    "契約は三か月前の通知で解約できます。",
    "def notice(days: int) -> bool:\n\treturn days >= 90  # ¯\\_(ツ)_/¯ 🦩",
    "A naïve café owner wrote " + "x" * 120 + " on the wall!",
    "Penguins live in the southern hemisphere.",
    "",
]
QWEN3_CONTEXT = 600  # more than one step's rows, and less than LONG needs

_MARKERS = ("<|im_start|>", "<|im_end|>", "</think>", "<|endoftext|>")


def save_qwen3(folder, *, embeds):
    config, tensors = seeded.load("qwen3")
    config["max_position_embeddings"] = QWEN3_CONTEXT
    if embeds:
        config["tie_word_embeddings"] = True
        tensors = {name.removeprefix("model."): v for name, v in tensors.items() if "lm_head" not in name}
    tiny.save(folder, config, tensors, dtype="F32")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": added[-1]["id"] + 1 + n, "content": text} for n, text in enumerate(_MARKERS)]
    end = added[-1]["id"]
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {entry["content"]: entry["id"] for entry in added}
    vocabulary |= {"yes": end + 1, "no": end + 2, "?Ċ": end + 3}
    tokenizer["model"]["merges"].append(["?", "Ċ"])
    if embeds:
        single = [
            {"Sequence": {"id": "A", "type_id": 0}},
            {"SpecialToken": {"id": _MARKERS[-1], "type_id": 0}},
        ]
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {_MARKERS[-1]: {"id": _MARKERS[-1], "ids": [end], "tokens": [_MARKERS[-1]]}},
        }
        stages = (("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize"))
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
            for n, (name, path) in enumerate(stages)
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        pooling = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": False}
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling | {"pooling_mode_lasttoken": True}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
