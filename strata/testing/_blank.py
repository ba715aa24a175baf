"""A model file that knows nothing: a token for each byte, a template that loses nothing, and zeros."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

_MARKERS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
START, END, THINK, END_THINK, CALL, END_CALL = range(256, 256 + len(_MARKERS))
VOCABULARY = END_CALL + 2
_WIDTH = 32

# The tools, and then each message, as JSON. The comment tells strata which syntax replies have.
_TEMPLATE = r"""
{#- Reasoning is in <think></think>, and tool_calls are in <tool_call>, with "name": and "arguments":. -#}
{%- for block in [tools or []] + messages %}<|im_start|>{{ block | tojson }}<|im_end|>{% endfor -%}
{%- if add_generation_prompt %}<|im_start|>
    {%- if enable_thinking is false %}<think></think>{% endif -%}
{% endif -%}
"""


def spell(tokens: Iterable[int]) -> str:
    pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, _MARKERS), b"\xff\xff"]
    return b"".join(pieces[token] for token in tokens).decode(errors="replace")


def read_chat(prompt: list[int]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The messages and tools that the template wrote. Any other prompt has neither."""
    starts, ends = ([at for at, token in enumerate(prompt) if token == mark] for mark in (START, END))
    try:
        tools, *messages = (json.loads(spell(prompt[a + 1 : b])) for a, b in zip(starts, ends, strict=False))
    except ValueError:
        return [], []
    for message in messages:
        message.pop("thinking", None)  # a copy of `reasoning_content`, for templates that use this name
    return messages, tools


def reply_so_far(prompt: list[int]) -> list[int]:
    """What follows the marker that starts a chat's reply."""
    return prompt[len(prompt) - prompt[::-1].index(START) :] if START in prompt else []


def write_blank_model(path: Path, context: int) -> None:
    import gguf

    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]  # byte-level vocabularies spell these from U+0100 on
    letters = [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("scripted")
    writer.add_context_length(context)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, *_MARKERS, "ÿÿ"])
    writer.add_token_merges(["ÿ ÿ"])  # a file needs one merge, and UTF-8 never holds this one's bytes
    writer.add_token_types([kinds.NORMAL] * 256 + [kinds.CONTROL] * len(_MARKERS) + [kinds.NORMAL])
    writer.add_eos_token_id(END)
    writer.add_chat_template(_TEMPLATE.strip())
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        "token_embd": (VOCABULARY, _WIDTH),
        **dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (_WIDTH,)),
        **{f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
