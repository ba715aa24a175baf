"""Plain text to ids by merging pairs, on `tokenizers`. It never sees a control token or a marker.

The library is configured through its JSON format: that is the quickest way in, and the one part of
its interface that version 1.0 left alone.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from strata._errors import ModelFileError
from strata._text.families import Family
from strata._text.vocabulary import BYTE, NORMAL, UNKNOWN, Vocabulary

SPACE = "▁"  # as SentencePiece writes it

# Text goes to the library a piece at a time. Given 16 KiB or more it starts a pool of threads that
# never end, and a very long word overflows its regex stack.
_PIECE = 4000  # characters, of up to four bytes
_OVERLAP = 256  # characters encoded twice to check a cut: far more than a word, and little of a piece


class PlainEncoder:
    def __init__(self, **stages: dict[str, Any] | None) -> None:
        """`stages` are the library's normalizer, pre_tokenizer and model."""
        import tokenizers

        spec: dict[str, Any] = {"version": "1.0", "added_tokens": [], **stages}
        try:
            parsed: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._library = parsed.compile() if hasattr(parsed, "compile") else parsed
        except Exception as error:  # before 1.0 it raises Exception itself
            raise ModelFileError(f"the vocabulary and its merges are inconsistent: {error}") from error

    def encode(self, text: str) -> Iterator[list[int]]:
        """The ids, a piece of the text at a time, so that a caller can stop early."""
        start = 0
        while len(text) - start > _PIECE:
            settled, length = self._settle(text[start : start + _PIECE])
            yield settled
            start += length
        yield self._encode_piece(text[start:])

    def _settle(self, piece: str) -> tuple[list[int], int]:
        """The ids of a piece's start, which later text will not change, and the characters they cover."""
        ids = self._encode_piece(piece)
        for cut in range(_PIECE - _OVERLAP, _PIECE - 3 * _OVERLAP, -1):
            tail = self._encode_piece(piece[cut:])
            kept = len(ids) - len(tail)
            if ids[kept:] == tail:  # starting afresh here gives the same tokens
                return ids[:kept], cut
        return ids, _PIECE

    def _encode_piece(self, piece: str) -> list[int]:
        ids: list[int] = self._library.encode(piece, add_special_tokens=False).ids
        return ids


class Bpe(PlainEncoder):
    def __init__(self, model: dict[str, Any], patterns: Sequence[str] = (), nfc: bool = False) -> None:
        steps = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        super().__init__(
            normalizer={"type": "NFC"} if nfc else None,
            pre_tokenizer={"type": "Sequence", "pretokenizers": [*steps, to_bytes]} if steps else None,
            model={"type": "BPE", **model},
        )


def byte_level_bpe(vocabulary: Vocabulary, family: Family) -> Bpe:
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    merges = vocabulary.strings("merges")
    for merge in merges:  # the library checks the halves, but may panic over the result
        if merge.replace(" ", "") not in ids:
            raise ModelFileError(f"tokenizer.ggml.merges holds {merge!r}, whose result is not a token")
    model = {"vocab": ids, "merges": merges, "ignore_merges": family.ignore_merges}
    return Bpe(model, family.patterns, nfc=vocabulary.value("normalizer.nfc", bool, family.nfc))


def sentencepiece_bpe(vocabulary: Vocabulary, listed: Sequence[str] = ()) -> Bpe:
    """Unless merges are `listed`, it joins whichever neighbours make the best-scoring token."""
    ids = vocabulary.of_type(NORMAL)
    if listed:
        pairs = (merge.partition(" ")[::2] for merge in listed)
    else:
        scores = vocabulary.per_token("scores").tolist()
        best_first = sorted(ids, key=lambda token: -scores[ids[token]])
        pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    byte_ids = vocabulary.of_type(BYTE)
    unknown = vocabulary.of_type(UNKNOWN)
    if byte_ids and byte_ids.keys() != {f"<0x{byte:02X}>" for byte in range(256)}:
        raise ModelFileError("the byte tokens of tokenizer.ggml.tokens are not <0x00> to <0xFF>")
    model = {
        "vocab": ids | byte_ids | unknown,
        "merges": merges,
        "byte_fallback": bool(byte_ids),
        "unk_token": next(iter(unknown), None),
        "fuse_unk": True,
    }
    return Bpe(model)
