"""BERT's tokenizer. GGUF marks the piece that begins a word with ▁, where BERT marks the others with ##."""

from collections.abc import Iterator

from strata._errors import ModelFileError
from strata._text.bpe import SPACE, PlainEncoder
from strata._text.vocabulary import CONTROL, UNKNOWN, UNUSED, Vocabulary

_LONGEST_WORD = 100  # characters; BERT reads a longer one as [UNK]


def role_token(vocabulary: Vocabulary, spelling: str, *roles: str) -> int:
    """Converters have named these roles in several ways."""
    if spelling in vocabulary.tokens:
        return vocabulary.tokens.index(spelling)
    for role in roles:
        if (token := vocabulary.token_id(role)) is not None:
            return token
    raise ModelFileError(f"the vocabulary has no {spelling} token")


class WordPiece(PlainEncoder):
    def __init__(self, vocabulary: Vocabulary) -> None:
        marked = vocabulary.of_type(CONTROL, UNKNOWN, UNUSED)
        ids = {
            text[1:] if text.startswith(SPACE) else f"##{text}": token
            for token, text in enumerate(vocabulary.tokens)
            if text not in marked
        }
        lowercase = vocabulary.value("normalizer.lowercase", bool, True)
        super().__init__(
            normalizer={
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": vocabulary.value("normalizer.strip_accents", bool, lowercase),
                "lowercase": lowercase,
            },
            pre_tokenizer={"type": "BertPreTokenizer"},
            model={
                "type": "WordPiece",
                "vocab": ids | {"[UNK]": role_token(vocabulary, "[UNK]", "unknown")},
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": _LONGEST_WORD,
            },
        )

    def encode(self, text: str) -> Iterator[list[int]]:
        """`Tokenizer` writes spaces as SentencePiece does."""
        return super().encode(text.replace(SPACE, " "))
