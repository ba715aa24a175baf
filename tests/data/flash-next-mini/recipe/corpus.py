"""The tokenizer, and the token streams of source files and chats."""

import ast
import json
import random
import textwrap
import zlib

import numpy as np

from recipe.config import BPE_SIZE, CHAT_TEMPLATE, CONTROL_TOKENS, END_OF_TEXT, MARKUP_TOKENS, SPLIT_PATTERN
from recipe.weights import initial_weights, save_half


def read_corpus(root):
    """Return the training files and the held-out files, each as {relative path: text}."""
    unwanted = {"site-packages", "encodings", "pydoc_data", "data"}
    train, held_out = {}, {}
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if unwanted & set(name.parts) or name.name.startswith("_sysconfigdata"):
            continue
        try:
            text = path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            continue
        keep_back = "test" not in name.as_posix() and zlib.crc32(name.as_posix().encode()) % 16 == 0
        (held_out if keep_back else train)[name.as_posix()] = text
    return train, held_out


def conversations(source, rng):
    """Yield (messages, tools) made from a file's short documented functions."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    lines = source.split("\n")
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef) or not ast.get_docstring(node) or len(node.body) < 2:
            continue
        summary = ast.get_docstring(node).split("\n")[0]
        params = [a.arg for a in node.args.args if a.arg not in ("self", "cls")]
        body = lines[node.body[1].lineno - 1 : node.end_lineno]
        if len(body) <= 12 and summary.isascii():
            code = f"def {node.name}({ast.unparse(node.args)}):\n"
            code += textwrap.indent(textwrap.dedent("\n".join(body)), "    ")
            thought = rng.choice(["", f"The function {node.name} is needed. {summary}"])
            yield (
                [
                    {"role": "user", "content": f"Write the function {node.name}. {summary}"},
                    {"role": "assistant", "reasoning_content": thought, "content": code},
                ],
                None,
            )
        if params and summary.isascii() and rng.random() < 0.4:
            key, value, result = params[0], rng.choice(params + [node.name]), str(rng.randrange(1000))
            schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
            tool = {
                "type": "function",
                "function": {"name": node.name, "description": summary, "parameters": schema},
            }
            value = rng.choice([value, str(rng.randrange(1000)), rng.choice(summary.split())])
            call = {"function": {"name": node.name, "arguments": {key: value}}}
            thought = rng.choice(["", f"I will call {node.name}."])
            yield (
                [
                    {"role": "user", "content": f"Call {node.name} with {value}"},
                    {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
                    {"role": "tool", "content": result},
                    {"role": "assistant", "content": f"The result is {result}."},
                ],
                [tool],
            )


def prepare(args):
    from tokenizers import (
        AddedToken,
        Regex,
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        trainers,
    )
    from transformers import PreTrainedTokenizerFast

    train, held_out = read_corpus(args.stdlib)
    bpe = Tokenizer(models.BPE())
    bpe.normalizer = normalizers.NFC()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    library = {name: text for name, text in train.items() if "test" not in name}
    bpe.train_from_iterator(
        library.values(),
        trainers.BpeTrainer(vocab_size=BPE_SIZE, initial_alphabet=alphabet, show_progress=False),
    )
    bpe.add_special_tokens(CONTROL_TOKENS)
    bpe.add_tokens([AddedToken(token, normalized=False) for token in MARKUP_TOKENS])
    assert bpe.token_to_id("<|endoftext|>") == END_OF_TEXT
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(args.work / "hf")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    (args.work / "hf" / "tokenizer_config.json").write_text(
        json.dumps(settings)
    )  # readable by transformers 4 too

    rng = random.Random(0)
    chats = [
        tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        for text in library.values()
        for messages, tools in conversations(text, rng)
    ]
    documents = list(train.values()) + chats
    rng.shuffle(documents)

    def stream(texts):
        return np.concatenate([np.array(bpe.encode(text).ids + [END_OF_TEXT], np.uint16) for text in texts])

    streams = {"train": stream(documents), "held_out": stream(held_out.values())}
    np.savez_compressed(args.work / "tokens.npz", **streams)
    (args.work / "held_out.json").write_text(json.dumps(held_out))
    save_half(initial_weights(), args.work / "initial.safetensors")
    print(len(train), "files,", len(chats), "chats,", len(held_out), "files held out")
    print("tokens:", {k: len(v) for k, v in streams.items()})
