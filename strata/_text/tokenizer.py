"""Text to token ids and back, from the vocabulary in a GGUF.

Tokens come in three sorts. *Markers* structure a prompt: control tokens, and added tokens such as
`</think>`. *Added words* are the other added tokens, such as runs of spaces, and match in any text.
Everything else is reached by merging.
"""

import math
import operator
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, dropwhile
from typing import Any

from strata._errors import ContextOverflowError, ModelFileError
from strata._text.bpe import SPACE, PlainEncoder, byte_level_bpe, sentencepiece_bpe
from strata._text.families import FAMILIES
from strata._text.vocabulary import BYTE, CONTROL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary
from strata._text.word_piece import WordPiece, role_token

_END_MARKERS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    *("<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>", "[e~[", "[EOT]", "[EOS]"),
    # Padding, and the start of another repository or file, at which code that is filled in ends.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"),
)
_WORD = re.compile(rf"[\w\s{SPACE}]+")
# Gemma 3 has HTML's tags as added tokens. They structure no prompt, and its `</s>` ends struck text.
_HTML = (
    "a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup|u|ul"
)
_WORD_OR_HTML = re.compile(rf"{_WORD.pattern}|</?({_HTML}|table|tbody|td|tfoot|th|thead|tr)>")
# A prompt is counted this far past its limit, which is quick, so that a near miss learns its exact length.
_COUNTED_EXCESS = 32_768

# Byte-level tokens spell each byte that is not a visible Latin-1 character with one from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))


class Tokenizer:
    """Immutable, so any thread may use it."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        vocabulary = Vocabulary(metadata)
        self._tokens = vocabulary.tokens
        self._types = vocabulary.types.astype("uint8").tobytes()
        self.size = len(self._tokens)

        model = vocabulary.value("model", str)
        self._bpe: PlainEncoder
        if model == "gpt2":
            name = vocabulary.value("pre", str, "default")
            if name not in FAMILIES:
                raise ModelFileError(f"unknown pre-tokenizer {name!r}: strata has {', '.join(FAMILIES)}")
            self._bpe = byte_level_bpe(vocabulary, FAMILIES[name])
            usually_adds_bos = FAMILIES[name].add_bos
        elif model == "llama":
            self._bpe = sentencepiece_bpe(vocabulary)
            usually_adds_bos = True
        elif model == "gemma4":
            self._bpe = sentencepiece_bpe(vocabulary, vocabulary.strings("merges"))
            usually_adds_bos = True
        elif model == "bert":
            self._bpe = WordPiece(vocabulary)
            usually_adds_bos = True
        else:
            raise ModelFileError(
                f"unknown tokenizer model {model!r}: strata has gpt2, llama, gemma4 and bert"
            )
        self._sentencepiece = model != "gpt2"
        self.add_space_prefix = self._sentencepiece and vocabulary.value(
            "add_space_prefix", bool, model == "llama"
        )
        self._prefix_scheme = vocabulary.value("metaspace.prepend_scheme", str, "")

        is_bert = model == "bert"
        self.add_space_prefix |= is_bert
        self.bos_id = role_token(vocabulary, "[CLS]", "bos", "cls") if is_bert else vocabulary.token_id("bos")
        self.add_bos = vocabulary.value("add_bos_token", bool, usually_adds_bos and self.bos_id is not None)
        if self.add_bos and self.bos_id is None:
            raise ModelFileError("the model file asks for a BOS token and has no tokenizer.ggml.bos_token_id")
        self.eos_id = (
            role_token(vocabulary, "[SEP]", "seperator", "eos")
            if is_bert
            else vocabulary.value("eos_token_id", int)
        )
        ends = {token for role in ("eos", "eot", "eom") if (token := vocabulary.token_id(role)) is not None}
        ends.update(vocabulary.token_ids("eos_token_ids"))  # of a model with more than those three
        for role in ("fim_pad", "fim_rep", "fim_sep"):
            if 0 <= (token := vocabulary.value(f"{role}_token_id", int, -1)) < self.size:
                ends.add(token)

        added = vocabulary.of_type(USER_DEFINED)
        is_word = (_WORD_OR_HTML if "<blockquote>" in added else _WORD).fullmatch
        self._words = {self._spell(token): token for text, token in added.items() if is_word(text)}
        self.markers = {text: token for text, token in added.items() if not is_word(text)}
        self.markers |= vocabulary.of_type(CONTROL, UNKNOWN)
        # Some files type their BOS or EOS as an ordinary token.
        self.markers |= {
            self._tokens[t]: t for t in (*ends, self.bos_id) if t is not None and self._is_tag(t)
        }
        self._word_pattern = _any_of(self._words)
        self._marker_pattern = _any_of(self.markers)
        # WordPiece reaches no marker but [UNK], which files type as a control token.
        self._forbidden = frozenset(
            t for t in self.markers.values() if self._types[t] != UNKNOWN and not is_bert
        )
        self.message_ends = frozenset(
            ends | {self.markers[text] for text in _END_MARKERS if text in self.markers}
        )
        # In gpt-oss's replies, one message follows another.
        goes_on = (
            {self.markers.get("<|end|>")} if {"<|return|>", "<|call|>"} <= self.markers.keys() else set()
        )
        self.stop_ids = self.message_ends - goes_on

    def encode(self, text: str, special: bool) -> list[int]:
        """Never adds BOS. Markers in the text become their own tokens only if `special`."""
        check_text(text, "the text")
        batches = self._encode_marked(text, "") if special else self._encode_plain(text, first=True)
        return list(chain.from_iterable(batches))

    def encode_prompt(
        self,
        text: str,
        guard: str = "",
        *,
        limit: int | None = None,
        deadline: float = math.inf,
        follows: bool = False,
    ) -> list[int]:
        """With markers, and one BOS if the model uses one. `guard` is dropped once markers are found.

        It gives up on a prompt that is far over `limit` tokens, or when `perf_counter` passes `deadline`.
        Text that `follows` other text gets no BOS, and no space from SentencePiece.
        """
        check_text(text, "the prompt")
        ids: list[int] = []
        for batch in self._encode_marked(text, guard, follows):
            ids += batch
            if limit is not None and len(ids) > limit + _COUNTED_EXCESS:
                raise ContextOverflowError(len(ids), limit, at_least=True)
            if time.perf_counter() > deadline:
                raise TimeoutError("the request did not finish within its timeout")
        if self.add_bos and self.bos_id is not None and not follows:
            return [self.bos_id, *dropwhile(self.bos_id.__eq__, ids)]
        return ids

    def encode_start(self, text: str, limit: int) -> list[int]:
        """Plain text, as far as it takes to pass `limit` tokens."""
        ids: list[int] = []
        for batch in self._encode_plain(text, first=True):
            ids += batch
            if len(ids) > limit:
                break
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text that follows other text, so SentencePiece puts no space before it."""
        return list(chain.from_iterable(self._encode_words(text)))

    def decode(self, ids: Iterable[int]) -> str:
        """Markers are spelled out, and bytes that are not UTF-8 become U+FFFD."""
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.add_space_prefix else text

    def piece(self, token: int) -> bytes:
        """The bytes of a token, which may be part of a character. Padding tokens have none."""
        kind = self._type(token)
        text = self._tokens[token]
        if kind == UNUSED:
            return b""
        if text in self.markers:
            return text.encode()
        if self._sentencepiece and kind == BYTE:
            return bytes.fromhex(text[3:5])
        if self._sentencepiece or kind == USER_DEFINED:
            return self._spell(token).encode()
        try:
            return text.translate(_TO_LATIN1).encode("latin-1")
        except UnicodeEncodeError:  # an added token that the file types as ordinary
            return text.encode()

    def is_control(self, token: int) -> bool:
        return self._type(token) in (CONTROL, UNKNOWN)

    def _type(self, token: int) -> int:
        if not 0 <= operator.index(token) < self.size:
            raise ValueError(f"token id {token} is outside the vocabulary of {self.size} tokens")
        return self._types[token]

    def _is_tag(self, token: int) -> bool:
        return self._tokens[token].startswith("<") and self._tokens[token].endswith(">")

    def _spell(self, token: int) -> str:
        return self._tokens[token].replace(SPACE, " ") if self._sentencepiece else self._tokens[token]

    def _encode_marked(self, text: str, guard: str, follows: bool = False) -> Iterator[list[int]]:
        def between(start: int, end: int) -> Iterator[list[int]]:
            part = text[start:end].replace(guard, "")
            return (
                self._encode_words(part) if follows and start == 0 else self._encode_plain(part, start == 0)
            )

        start = 0
        for marker in self._marker_pattern.finditer(text):
            yield from between(start, marker.start())
            yield [self.markers[marker[0]]]
            start = marker.end()
        yield from between(start, len(text))

    def _encode_plain(self, text: str, first: bool) -> Iterator[list[int]]:
        return self._encode_words(" " + text if self._needs_space(text, first) else text)

    def _encode_words(self, text: str) -> Iterator[list[int]]:
        start = 0
        for word in self._word_pattern.finditer(text) if self._words else ():
            yield from self._merge(text[start : word.start()])
            yield [self._words[word[0]]]
            start = word.end()
        yield from self._merge(text[start:])

    def _needs_space(self, text: str, first: bool) -> bool:
        """SentencePiece puts a space before every text; Hugging Face's schemes make exceptions."""
        if self._prefix_scheme and text.startswith((" ", SPACE)):
            return False
        return self.add_space_prefix and text != "" and (first or self._prefix_scheme != "first")

    def _merge(self, text: str) -> Iterator[list[int]]:
        for ids in self._bpe.encode(text.replace(" ", SPACE) if self._sentencepiece else text):
            yield ids if self._forbidden.isdisjoint(ids) else list(self._spell_markers(ids))

    def _spell_markers(self, ids: list[int]) -> Iterator[int]:
        """Where merges lead to a marker, it is written a character at a time instead."""
        for token in ids:
            if token in self._forbidden:
                for letter in self._tokens[token]:
                    yield from chain.from_iterable(self._bpe.encode(letter))
            else:
                yield token


def check_text(text: str, where: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{where} should be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{where} has a lone surrogate, {text[error.start]!r}, at position {error.start}"
        ) from None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
