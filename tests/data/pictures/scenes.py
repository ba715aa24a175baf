"""The pictures and chats of the references, and small seeded checkpoints with vision towers."""

import json
from pathlib import Path

import numpy as np
from data.convert import tiny
from data.families import seeded
from PIL import Image

HERE = Path(__file__).parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Width and height. The first has one line of tiles, and is the only one that the default tests run.
SHAPES = {"banner": (900, 200), "landscape": (640, 300), "portrait": (333, 601), "square": (97, 97)}
QUESTION = "Describe the shapes and their colours."

MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
START, PAD, END = range(261, 264)
_TEMPLATE = (
    "{% for m in messages %}<|start|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}"
    + "".join(MARKERS)
    + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
# Heads of 24 and a feed-forward of 88 are no multiples of 32, as in the published towers.
VISION = {
    "depth": 2,
    "hidden_size": 96,
    "num_heads": 4,
    "intermediate_size": 88,
    "num_position_embeddings": 36,
}
FAMILIES = {"qwen35": ("Qwen3_5", "qwen3_5"), "qwen4exp": ("Qwen4Exp", "qwen4_exp")}
SEEDED_LOGITS = 40  # the last rows of each prompt, whose logits are stored


def scene(width, height, seed=0):
    """A red disc and a blue square, on a sky that fades, with a little noise."""
    y, x = np.indices((height, width))
    pixels = np.stack([200 + 50 * y / height, 220 + 30 * y / height, np.full(y.shape, 250)], -1)
    size = min(width, height) / 4
    pixels[np.hypot(x - width / 4, y - height / 2) < size] = 210, 30, 30
    pixels[np.maximum(abs(x - 3 * width / 4), abs(y - height / 2)) < 0.8 * size] = 20, 40, 200
    return Image.fromarray((pixels + 5 * tiny.noise(f"scene {seed}", pixels.shape)).astype(np.uint8))


def static(width, height, seed=0):
    """Coloured blocks, so that every patch differs from the others."""
    blocks = 127.5 + 127 * tiny.noise(f"static {seed}", (height // 5 + 1, width // 5 + 1, 3))
    return Image.fromarray(blocks.repeat(5, 0).repeat(5, 1)[:height, :width].astype(np.uint8))


def said(*parts, role="user"):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return {"role": role, "content": content}


def seeded_chat():
    """A wide picture and a small tall one, which is enlarged. The last text is past the indexer's budget."""
    return [
        said("Look at", static(400, 210), "this."),
        {"role": "assistant", "content": "I see"},
        said(static(61, 135, seed=1), "And how does this one differ from the first of the two?"),
    ]


def _vision_shapes(text_width):
    width = VISION["hidden_size"]
    inner = VISION["intermediate_size"]
    layer = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
    }
    layer |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    parts = {f"blocks.{i}.{name}": shape for i in range(VISION["depth"]) for name, shape in layer.items()}
    parts |= {"patch_embed.proj": (width, 3, 2, 16, 16), "merger.norm": (width,)}
    parts |= {"merger.linear_fc1": (4 * width, 4 * width), "merger.linear_fc2": (text_width, 4 * width)}
    shapes = {f"{name}.weight": shape for name, shape in parts.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in parts.items()}
    return shapes | {"pos_embed.weight": (VISION["num_position_embeddings"], width)}


def save(folder, family):
    config, tensors = seeded.load(family) if family == "qwen35" else tiny.load(family)
    tensors = {name.replace("model.", "model.language_model.", 1): v for name, v in tensors.items()}
    gains = {"patch_embed.proj.weight": 0.125, "pos_embed": 8, "attn.qkv.weight": 2, ".bias": 0.25}
    for name, shape in _vision_shapes(config["hidden_size"]).items():
        gain = next((gain for part, gain in gains.items() if part in name), 1)
        tensors[f"model.visual.{name}"] = tiny.weights(name, shape) * np.float32(gain)
    class_name, model_type = FAMILIES[family]
    whole = {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": config | {"max_position_embeddings": 2048},
        "vision_config": VISION | {"out_hidden_size": config["hidden_size"], "patch_size": 16},
        "vision_start_token_id": START,
        "image_token_id": PAD,
        "vision_end_token_id": END,
        "video_token_id": END + 1,
    }
    tiny.save(folder, whole, tensors, dtype="F32")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": id, "content": text} for id, text in enumerate(MARKERS, START)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
    processor = {
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.6, 0.4],
        "patch_size": 16,
        "merge_size": 2,
    }
    processor |= {"temporal_patch_size": 2, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
