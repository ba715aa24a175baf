"""A Hugging Face tokenizer as GGUF's `tokenizer.*` keys."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from strata._convert.sentencepiece import (
    BYTE,
    CONTROL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Token,
    read_sentencepiece,
)
from strata._convert.settings import Settings, read_bytes
from strata._errors import ModelFileError
from strata._text.families import FAMILIES

_NEVER_MERGED = -10000.0  # the score of a padding token, as in llama.cpp's files
# GGUF stores only a name for how text is split into words. Where several mean the same, these are written.
_PRE_TOKENIZERS = {
    (FAMILIES[name].patterns, FAMILIES[name].ignore_merges): name
    for name in (
        "gpt-2",
        "smollm",
        "llama-bpe",
        "dbrx",
        "qwen2",
        "qwen35",
        "tekken",
        "gpt-4o",
        "minimax-m2",
        "deepseek-v3",
    )
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

Metadata = dict[str, Any]


def vocabulary_metadata(folder: Path, size: int) -> Metadata:
    """The keys for the tokenizer in `folder`, padded to `size`, the rows of the model's embedding."""
    try:
        return _metadata(folder, size)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ModelFileError(f"{folder}: the tokenizer's files are malformed: {error!r}") from error


def _metadata(folder: Path, size: int) -> Metadata:
    spec = Settings.read(folder / "tokenizer.json", optional=True)
    older = Settings.read(folder / "special_tokens_map.json", optional=True)
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    config = Settings(config.path, {**older.values, **config.values})

    if any(step["type"] == "ByteLevel" for step in _steps(spec.get("pre_tokenizer"))):
        tokens, keys = _byte_level(spec)
    elif spec.get("model", {}).get("type") == "WordPiece":
        tokens, keys = _word_piece(spec)
    else:
        tokens, keys = _sentencepiece(spec, config)
    _add_tokens(tokens, spec, config)
    if not tokens or min(tokens) < 0 or max(tokens) >= size:
        last = max(tokens, default=None)
        raise ModelFileError(
            f"{folder}: the tokenizer's ids reach {last}, but the model embeds {size} tokens"
        )

    padded = [tokens.get(id) or Token(f"[PAD{id}]", UNUSED, _NEVER_MERGED) for id in range(size)]
    keys["tokens"] = [token.text for token in padded]
    if wrong := [text for text in keys["tokens"] if not isinstance(text, str)]:
        raise ModelFileError(f"{folder}: the tokenizer has the token {wrong[0]!r:.60}, which is not text")
    keys["token_type"] = np.array([token.kind for token in padded], np.int32)
    if keys["model"] == "llama":
        keys["scores"] = np.array([token.score for token in padded], np.float32)
    keys |= _special_tokens(keys["tokens"], spec, config)
    if isinstance(clean := config.get("clean_up_tokenization_spaces"), bool):
        keys["clean_spaces"] = clean
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(config)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    children = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for child in children for step in _steps(child)]


def _merges(spec: Settings) -> list[list[str]]:
    model = spec.section("model")
    model.require(type="BPE", continuing_subword_prefix="", end_of_word_suffix="")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model.values["merges"]]


def _byte_level(spec: Settings) -> tuple[dict[int, Token], Metadata]:
    keys: Metadata = {"model": "gpt2", "merges": [f"{left} {right}" for left, right in _merges(spec)]}
    patterns = tuple(filter(None, (_pattern(step, spec) for step in _steps(spec.get("pre_tokenizer")))))
    model = spec.values["model"]
    keys["pre"] = _PRE_TOKENIZERS.get((patterns, model.get("ignore_merges", False)))
    if keys["pre"] is None:
        raise spec.error(f"strata knows no GGUF name for the pre-tokenizer that splits by {patterns}")
    normalizers = {step["type"] for step in _steps(spec.get("normalizer"))}
    if normalizers - {"NFC"}:
        raise spec.error(f"the normalizers {sorted(normalizers)} cannot be converted; only NFC can")
    keys["normalizer.nfc"] = "NFC" in normalizers
    return {id: Token(text) for text, id in model["vocab"].items()}, keys


def _word_piece(spec: Settings) -> tuple[dict[int, Token], Metadata]:
    spec.section("model").require(continuing_subword_prefix="##", max_input_chars_per_word=100)
    spec.section("pre_tokenizer").require(type="BertPreTokenizer")
    normalizer = spec.section("normalizer")
    normalizer.require(type="BertNormalizer", clean_text=True, handle_chinese_chars=True)
    lowercase = bool(normalizer.get("lowercase", False))
    vocab = spec.values["model"]["vocab"]
    keys = {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": bool(normalizer.get("strip_accents", lowercase)),
        "seperator_token_id": vocab["[SEP]"],  # as GGUF spells it
    }
    return {id: Token(text[2:] if text.startswith("##") else f"▁{text}") for text, id in vocab.items()}, keys


def appended_token(folder: Path, tokens: list[str]) -> int | None:
    """The token that the tokenizer puts after every text, if it does."""
    spec = Settings.read(folder / "tokenizer.json", optional=True)
    for step in _steps(spec.get("post_processor")):
        match step:
            case {"type": "TemplateProcessing", "single": [*_, {"SpecialToken": {"id": text}}]} if (
                text in tokens
            ):
                return tokens.index(text)
    return None


def _pattern(step: dict[str, Any], spec: Settings) -> str | None:
    """The regular expression whose matches this step makes into words, if it splits at all."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return FAMILIES["gpt-2"].patterns[0] if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            step["behavior"],
            step["invert"],
        ) in (("Isolated", False), ("Removed", True)):
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
    raise spec.error(f"the pre-tokenizer {step} cannot be converted")


def _sentencepiece(spec: Settings, config: Settings) -> tuple[dict[int, Token], Metadata]:
    proto = spec.path.with_name("tokenizer.model")
    if proto.exists():
        pieces, prefix = read_sentencepiece(proto)
        tokens = dict(enumerate(pieces))
    elif spec.values:
        tokens = _scored_by_merges(spec)
        prefix = False
    else:
        raise ModelFileError(f"{proto.parent}: there is neither tokenizer.json nor tokenizer.model")

    keys: Metadata = {"model": "llama", "pre": "default"}
    has_spaces = True
    for step in _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Metaspace", "replacement": "▁"}:
                keys["metaspace.prepend_scheme"] = step.get("prepend_scheme", "always")
                prefix = keys["metaspace.prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                has_spaces = False
            case {"type": "Split", "pattern": {"String": " "}} if not has_spaces:
                pass
            case _:
                raise spec.error(f"the step {step} cannot be converted")
    return tokens, keys | {"add_space_prefix": bool(config.get("add_prefix_space", prefix))}


def _scored_by_merges(spec: Settings) -> dict[int, Token]:
    """SentencePiece joins the pair that makes the best-scoring token, so an early merge is a high score."""
    merges = _merges(spec)
    model = spec.values["model"]
    if not model.get("byte_fallback"):
        raise spec.error("neither byte-level BPE nor SentencePiece BPE with byte fallback")
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    tokens = {}
    for text, id in model["vocab"].items():
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            tokens[id] = Token(text, BYTE)
        elif text == (model.get("unk_token") or "<unk>"):
            tokens[id] = Token(text, UNKNOWN)
        else:
            tokens[id] = Token(text, score=-ranks.get(text, len(ranks)))
    return tokens


def _add_tokens(tokens: dict[int, Token], spec: Settings, config: Settings) -> None:
    oldest = Settings.read(spec.path.with_name("added_tokens.json"), optional=True)
    added = {id: {"content": text} for text, id in oldest.values.items()}
    added |= {entry["id"]: entry for entry in spec.get("added_tokens", [])}
    added |= {int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()}
    for id, entry in added.items():
        text = entry["content"]
        token = tokens.get(id, Token(text))._replace(text=text)
        if token.kind not in (UNKNOWN, CONTROL):
            # Many models leave markers such as <|fim_prefix|> unflagged.
            special = entry.get("special") or re.fullmatch("<[|｜].*[|｜]>", text)
            token = token._replace(kind=CONTROL if special else USER_DEFINED)
        tokens[id] = token


def _special_tokens(texts: list[str], spec: Settings, config: Settings) -> Metadata:
    ids = {text: id for id, text in enumerate(texts)}
    model = Settings.read(spec.path.with_name("config.json"), optional=True).section("text_config")
    generation = Settings.read(spec.path.with_name("generation_config.json"), optional=True)

    def listed(settings: Settings, key: str) -> list[int]:
        values = value if isinstance(value := settings.get(key), list) else [value]
        return [id for id in values if type(id) is int and 0 <= id < len(texts)]

    keys: Metadata = {}
    for role, name in _ROLES.items():
        token = config.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if found := [ids[text]] if text in ids else listed(model, f"{role}_token_id"):
            keys[f"{name}_token_id"] = found[0]
    other_ends = [id for id in listed(generation, "eos_token_id") if id != keys.get("eos_token_id")]
    roles = ("eot_token_id", "eom_token_id")
    keys |= zip(roles, other_ends, strict=False)
    if len(other_ends) > len(roles):  # GGUF's own keys have no room for the rest
        keys["eos_token_ids"] = np.array(other_ends, np.int32)

    # Without a tokenizer.json, transformers' default for SentencePiece is to add BOS.
    keys["add_bos_token"] = bool(config.get("add_bos_token", not spec.values))
    for step in _steps(spec.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            first = step["single"][0].get("SpecialToken")
            keys["add_bos_token"] = first is not None
            if first is not None:
                keys["bos_token_id"] = ids[first["id"]]
    return keys


def _chat_templates(config: Settings) -> Metadata:
    folder = config.path.parent
    stored = Settings.read(folder / "chat_template.json", optional=True).get("chat_template")
    stored = stored or config.get("chat_template", [])
    templates = {"default": stored} if isinstance(stored, str) else {t["name"]: t["template"] for t in stored}
    if (default := folder / "chat_template.jinja").exists():
        files = {"default": default} | {
            f.stem: f for f in sorted(folder.glob("additional_chat_templates/*.jinja"))
        }
        templates = {name: read_bytes(file).decode().replace("\r\n", "\n") for name, file in files.items()}

    keys: Metadata = {}
    for name, template in templates.items():
        if not isinstance(template, str):
            raise config.error(f"the chat template {name!r} is not text")
        if name == "default":
            keys["tokenizer.chat_template"] = template
        else:
            name = re.sub("[^A-Za-z0-9]", "_", name)
            keys[f"tokenizer.chat_template.{name}"] = template
            keys.setdefault("tokenizer.chat_templates", []).append(name)
    return keys
