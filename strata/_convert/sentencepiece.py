"""The few fields of a SentencePiece `tokenizer.model`, a protocol buffer, that a GGUF keeps."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from strata._convert.settings import read_bytes
from strata._errors import ModelFileError

# Field numbers in sentencepiece_model.proto. Of the model:
_PIECE = 1
_TRAINER = 2
_NORMALIZER = 3
# Of a piece:
_TEXT = 1
_SCORE = 2
_TYPE = 3
# Of the trainer, and that field's value for byte-pair encoding:
_ALGORITHM = 3
_BPE = 2
# Of the normalizer:
_CHARACTER_MAP = 2
_DUMMY_PREFIX = 3

# Protocol buffers' wire types: a varint, bytes after their length, and the sizes of the fixed-width ones.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_BYTES = {1: 8, 5: 4}

# SentencePiece and GGUF number the kinds of token alike.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Token(NamedTuple):
    text: str
    kind: int = NORMAL
    score: float = 0.0


def read_sentencepiece(path: Path) -> tuple[list[Token], bool]:
    """The tokens, and whether a space is put before the text."""
    try:
        fields = list(_fields(read_bytes(path)))
        tokens = [_token(dict(_fields(value))) for number, value in fields if number == _PIECE]
        messages = dict(fields)
        trainer = dict(_fields(messages.get(_TRAINER, b"")))
        normalizer = dict(_fields(messages.get(_NORMALIZER, b"")))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise ModelFileError(f"{path}: damaged, or not a SentencePiece model") from None
    if trainer.get(_ALGORITHM) != _BPE or normalizer.get(_CHARACTER_MAP):
        raise ModelFileError(f"{path}: only SentencePiece BPE without a normalizer can be converted")
    return tokens, bool(normalizer.get(_DUMMY_PREFIX, True))


def _token(piece: dict[int, Any]) -> Token:
    (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
    return Token(piece[_TEXT].decode(), piece.get(_TYPE, NORMAL), score)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and its value: an integer for a varint, bytes for all else."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):  # 64 bits take up to ten bytes of seven
            byte = message[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("endless varint")

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == _VARINT:
            yield number, varint()
            continue
        size = varint() if wire_type == _WITH_LENGTH else _FIXED_BYTES[wire_type]
        position += size
        if position > len(message):
            raise ValueError("truncated field")
        yield number, message[position - size : position]
