"""How each family of byte-level vocabularies splits text into words, which a GGUF only names."""

from typing import NamedTuple


class Family(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token as a whole skips the merges
    nfc: bool = False  # unless the file says otherwise
    add_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_LLAMA3 = (
    f"(?i:{_CONTRACTION})|{_LEAD}" + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|" + _SPACES
)
_QWEN2 = f"(?i:{_CONTRACTION})|{_LEAD}" + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|" + _SPACES
_QWEN35 = (
    f"(?i:{_CONTRACTION})|{_LEAD}"
    r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|" + _SPACES
)
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|" + _SPACES
)
_O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_CONTRACTION})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_CONTRACTION})?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|" + _SPACES
)
_KIMI = (
    r"\p{Han}+|"
    + _O200K.replace(_UPPER, rf"[{_UPPER}&&[^\p{{Han}}]]").replace(_LOWER, rf"[{_LOWER}&&[^\p{{Han}}]]")
).replace(r"[\r\n/]", r"[\r\n]")
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters, hiragana and katakana
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|" + _SPACES,
)

# By `tokenizer.ggml.pre`.
FAMILIES = {
    name: family
    for names, family in [
        ("default", Family((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}"))),
        ("gpt-2 phi-2", Family((_GPT2,))),
        ("smollm refact starcoder command-r", Family((r"\p{N}", _GPT2))),
        ("llama-bpe llama3 llama-v3 falcon3", Family((_LLAMA3,), ignore_merges=True, add_bos=True)),
        ("chatglm-bpe dbrx smaug-bpe", Family((_LLAMA3,))),
        ("glm4 glm5", Family((_LLAMA3,), ignore_merges=True)),
        ("qwen2 deepseek-r1-qwen", Family((_QWEN2,), nfc=True)),
        ("qwen35", Family((_QWEN35,), nfc=True)),
        ("tekken pixtral", Family((_TEKKEN,), ignore_merges=True, add_bos=True)),
        ("gpt-4o", Family((_O200K,), ignore_merges=True)),
        ("minimax-m2", Family((_O200K,), nfc=True)),
        ("kimi-k2", Family((_KIMI,), ignore_merges=True)),
        ("deepseek-v3", Family(_DEEPSEEK3)),
    ]
    for name in names.split()
}
