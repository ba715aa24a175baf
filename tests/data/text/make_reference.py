"""Writes the stored answers of transformers and sentencepiece that the text tests compare with.

pip install transformers sentencepiece jinja2 && python tests/data/text/make_reference.py
"""

import hashlib
import io
import json
from datetime import datetime
from pathlib import Path
from unittest import mock

import sentencepiece
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

HERE = Path(__file__).parent
MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TODAY = "2025-03-14"

TEXTS = [
    "",
    " ",
    "Hello, world!",
    "  two leading, three trailing   ",
    "I'm sure they'll say IT'S fine; we've won.",
    "3.14159 and 1,000,000 in 2024;  1 after two spaces\n\n2 after a blank line, ² ½ ٣",
    "def f(x):\n\tif x <= 10:\n        return [x ** 2]\r\n\r\n\n",
    "天空为什么是蓝色的？因为瑞利散射。鱻",
    "🦩 👨‍👩‍👧‍👦 🇯🇵 ❤️",
    "café cafe\u0301 Ångström Привет مرحبا नमस्ते 안녕하세요",
    "no\u00a0break\u2003em\u200bzero\x00nul\x04eot\x7fdel\ufffd",
    "<b>a < b</b> <|not_a_token|> [x]",
]
MARKED = ["<|im_start|>user\nHi<|im_end|>\n", "<|start_of_role|>user<|end_of_role|> Hi <|end_of_text|>"]
# Long texts, as a unit and a count. Only a digest of their ids is stored.
REPEATS = [
    (" ".join(TEXTS), 100),
    (" ", 1_000_000),
    ("a", 200_000),
    ("tokenization", 3000),
    ("天空是蓝色的", 3000),
    ("🦩", 9000),
    ("1234567", 2000),
    ("=", 10_001),
    (" \n", 9000),
]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The <b>weather</b> in a city, in °C & 'words'",
            "parameters": {
                "type": "object",
                "properties": {"filename": {"type": "string"}, "days": {"type": "number", "minimum": 1.0}},
            },
        },
    }
]
CHATS = [
    {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": False},
    {"messages": [{"role": "user", "content": "\n\n  Spaces merge with the template's own. \n"}]},
    {
        "messages": [
            {"role": "system", "content": "用中文回答 🦩"},
            {"role": "user", "content": "> Is a<b, <i>really</i>? <"},
            {"role": "assistant", "content": "filename: <<<HEAD"},
            {"role": "user", "content": ""},
        ]
    },
    {
        "messages": [{"role": "user", "content": "Oslo?"}, {"role": "tool", "content": '{"degrees": -3}'}],
        "tools": TOOLS,
    },
    {
        "messages": [{"role": "user", "content": "Summarise."}],
        "options": {"documents": [{"text": "One."}, {"text": "二"}], "controls": {"citations": True}},
    },
]


def digest(ids):
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()


def transformers_reference(name):
    # This class follows the model's tokenizer.json. For SmolLM2, AutoTokenizer picks GPT2Tokenizer, which
    # in transformers 5 leaves out the file's step that splits digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)

    def encode(text, special):
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not special)

    def render(messages, tools=None, add_generation_prompt=True, options=None):
        with mock.patch.object(chat_template_utils, "datetime") as clock:
            clock.now.return_value = datetime.fromisoformat(TODAY)
            return tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, **options or {}
            )["input_ids"]

    texts = [(text, False) for text in TEXTS + MARKED] + [(text, True) for text in MARKED]
    return {
        "today": TODAY,
        "texts": [
            {"text": text, "special": special, "ids": ids, "decoded": tokenizer.decode(ids)}
            for text, special in texts
            for ids in [encode(text, special)]
        ],
        "repeats": [{"unit": u, "count": n, "sha256": digest(encode(u * n, False))} for u, n in REPEATS],
        "chats": [{"arguments": chat, "ids": render(**chat)} for chat in CHATS],
    }


def sentencepiece_reference(add_dummy_prefix):
    """A tiny model with Llama 2's settings, trained on the project's licence."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((HERE.parents[2] / "LICENSE").read_text().splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=add_dummy_prefix,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    ids = range(model.vocab_size())
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte, 1: lambda _: True}
    texts = [*TEXTS, "The software is provided without warranty", "THE AUTHORS  OR <s> HOLDERS"]
    repeats = [*REPEATS, ("permission to use the Software, ", 1000)]
    return {
        "add_space_prefix": add_dummy_prefix,
        "tokens": [model.id_to_piece(token) for token in ids],
        "scores": [model.get_score(token) for token in ids],
        "token_type": [next(kind for kind, test in kinds.items() if test(token)) for token in ids],
        "texts": [
            {"text": text, "special": False, "ids": ids, "decoded": model.decode(ids)}
            for text in texts
            for ids in [model.encode(text)]
        ],
        "repeats": [{"unit": u, "count": n, "sha256": digest(model.encode(u * n))} for u, n in repeats],
    }


def write(name, reference):
    fields = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items()]
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    for short_name, hub_name in MODELS.items():
        write(short_name, transformers_reference(hub_name))
    write("sentencepiece", sentencepiece_reference(add_dummy_prefix=True))
    write("sentencepiece_no_prefix", sentencepiece_reference(add_dummy_prefix=False))
