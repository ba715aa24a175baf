"""Texts to the tokens that a model embeds or ranks: framed as it was trained, and within its context."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from strata._errors import ContextOverflowError, ModelFileError
from strata._text.tokenizer import Tokenizer, check_text

_PROMPT_KEY = "tokenizer.chat_template.rerank"
# A text is counted this far past the context, which is quick, so that a near miss learns its exact length.
_COUNTED_EXCESS = 32_768


class Passage(NamedTuple):
    ids: list[int]
    first_segment: int  # how many of them belong to the query, or to a text that stands alone


class Passages:
    """A marker that a text spells out stays text."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, context: int, ranks: bool) -> None:
        self._tokenizer = tokenizer
        self._context = context
        is_bert = metadata["tokenizer.ggml.model"] == "bert"
        self._opening = tokenizer.encode_prompt("")
        self._closing = [tokenizer.eos_id] if is_bert or metadata.get("tokenizer.ggml.add_eos_token") else []
        self._between = self._closing
        self._leads = ("", "")  # text that is tokenized together with the query, and with the document
        if ranks and not is_bert:
            self._read_prompt(metadata.get(_PROMPT_KEY))

    def _read_prompt(self, prompt: Any) -> None:
        found = isinstance(prompt, str) and re.fullmatch(
            r"(.*)\{query\}(.*)\{document\}(.*)", prompt, re.DOTALL
        )
        if not found:
            raise ModelFileError(
                f"a reranker needs {_PROMPT_KEY}, with {{query}} and then {{document}} in it"
            )
        before, between, after = found.groups()
        # A space merges with the word after it, and a line break with the punctuation before it.
        self._opening = self._tokenizer.encode_prompt(before.rstrip(" "))
        self._leads = (before[len(before.rstrip(" ")) :], between)
        self._between = []
        self._closing = self._tokenizer.encode_prompt(after, follows=True)

    def _encode(self, text: str, truncate: bool) -> list[int]:
        return self._tokenizer.encode_start(text, self._context + (0 if truncate else _COUNTED_EXCESS))

    def _overflow(self, needed: int, where: str) -> ContextOverflowError:
        error = ContextOverflowError(needed, self._context, at_least=needed > self._context + _COUNTED_EXCESS)
        error._passage = where
        return error

    def single(self, text: str, where: str, truncate: bool) -> Passage:
        check_text(text, where)
        room = self._context - len(self._opening) - len(self._closing)
        ids = self._encode(text, truncate)
        if room < 1 or (len(ids) > room and not truncate):
            raise self._overflow(self._context - room + len(ids), where)
        framed = [*self._opening, *ids[:room], *self._closing]
        if not framed:
            raise ValueError(f"{where} is empty")
        return Passage(framed, len(framed))

    def pair(self, query: str, document: str, where: str, truncate: bool) -> Passage:
        """Cutting shortens the longer of the two first."""
        check_text(query, "the query")
        check_text(document, where)
        query_lead, between = self._leads
        heading = between.rstrip(" ")
        first = self._encode(query_lead + query + heading, truncate)
        second = self._encode(between[len(heading) :] + document, truncate)
        room = self._context - len(self._opening) - len(self._between) - len(self._closing)
        if len(first) + len(second) > room:
            kept_heading = self._tokenizer.encode_continuation(heading)
            if not truncate or room // 2 <= len(kept_heading):
                raise self._overflow(
                    self._context - room + len(first) + len(second), f"the query with {where}"
                )
            if len(first) > (share := max(room // 2, room - len(second))):
                first = first[: share - len(kept_heading)] + kept_heading
            second = second[: room - len(first)]
        start = [*self._opening, *first, *self._between]
        return Passage([*start, *second, *self._closing], len(start))
