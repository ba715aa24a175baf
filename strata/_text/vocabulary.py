"""The `tokenizer.ggml.*` keys of a GGUF, checked as they are read."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata._errors import ModelFileError

_T = TypeVar("_T")
_PREFIX = "tokenizer.ggml."
_LONGEST_TOKEN = 4096  # characters; `tokenizers` panics on a token of 64 KiB

# The values of `token_type`.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens = self.strings("tokens")
        if not 0 < max(map(len, self.tokens), default=0) <= _LONGEST_TOKEN:
            raise ModelFileError(f"{_PREFIX}tokens is empty or has a token over {_LONGEST_TOKEN} characters")
        self.types = self.per_token("token_type")
        if not np.isin(self.types, range(BYTE + 1)).all():
            raise ModelFileError(f"{_PREFIX}token_type holds an unknown type")

    def value(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._metadata.get(_PREFIX + key, default)
        if value is None:
            raise ModelFileError(f"the model file has no {_PREFIX}{key}")
        if type(value) is not kind:
            raise ModelFileError(f"{_PREFIX}{key} should be {kind.__name__}, not {type(value).__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        strings = self.value(key, list)
        if set(map(type, strings)) - {str}:
            raise ModelFileError(f"{_PREFIX}{key} should hold strings")
        return strings

    def per_token(self, key: str) -> NDArray[Any]:
        numbers = self.value(key, np.ndarray)
        if numbers.shape != (len(self.tokens),) or numbers.dtype.kind not in "iuf":
            raise ModelFileError(
                f"{_PREFIX}{key} should hold a number for each of {len(self.tokens)} tokens, "
                f"not {numbers.size} of type {numbers.dtype}"
            )
        return numbers

    def token_id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        if _PREFIX + key not in self._metadata:
            return None
        token = self.value(key, int)
        if not 0 <= token < len(self.tokens):
            raise ModelFileError(f"{_PREFIX}{key} is {token}, outside the {len(self.tokens)} tokens")
        return token

    def token_ids(self, key: str) -> list[int]:
        ids = self.value(key, np.ndarray, np.empty(0, np.int32))
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= len(self.tokens))).any():
            raise ModelFileError(f"{_PREFIX}{key} should hold ids of the {len(self.tokens)} tokens")
        return [int(token) for token in ids]

    def of_type(self, *types: int) -> dict[str, int]:
        ids = np.flatnonzero(np.isin(self.types, types)).tolist()
        return {self.tokens[token]: token for token in ids if self.tokens[token]}
