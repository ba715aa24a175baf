"""The tokens that a Harmony reply may go on with: one free thought, and then an answer or a call."""

from typing import TYPE_CHECKING

import numpy as np

from strata._chat.harmony.parser import Part
from strata._chat.harmony.tokens import Harmony
from strata._chat.masker import Mask, allow, check_matcher
from strata._text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class HarmonyMasker:
    """Has the methods of `LogitMasker`. A grammar starts at a channel's name, unless `part` is the answer."""

    def __init__(
        self,
        harmony: Harmony,
        tokenizer: Tokenizer,
        words: int,
        part: Part,
        forced: tuple[int, ...],
        matcher: "LLMatcher | None",
        budget: int | None,
        may_call: bool,
    ) -> None:
        """A mask has this many `words`. In a header, the token after `forced` begins the channel's name."""
        self._harmony = harmony
        self._tokenizer = tokenizer
        self._words = words
        self._part = part
        self._forced = forced
        self._matcher = matcher
        self._left = float("inf") if budget is None else budget
        self._may_call = may_call
        self._spend(0)

    @property
    def finished(self) -> bool:
        return self._matcher is None and self._part is Part.ANSWER and not self._forced

    def mask(self) -> Mask | None:
        harmony = self._harmony
        mask = np.zeros(self._words, np.uint32)
        if self._forced:
            return allow(mask, self._forced[0])
        if self._part is Part.THOUGHT or self.finished:
            return None
        if self._matcher:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            check_matcher(self._matcher)
        else:
            allow(mask, harmony.final[0])
            allow(mask, harmony.commentary[0] if self._may_call else harmony.final[0])
        return allow(mask, harmony.analysis[0]) if self._part is Part.HEADER and self._left > 0 else mask

    def advance(self, token_id: int) -> None:
        harmony = self._harmony
        if self._forced:
            if token_id != self._forced[0]:
                raise ValueError(f"token {token_id} is not allowed here")
            self._forced = self._forced[1:]
        elif self._part is Part.THOUGHT and token_id == harmony.end:
            self._end_thought(harmony.next_message)
        elif self._part is Part.THOUGHT:
            self._spend(1)
        elif self._part is Part.HEADER and token_id == harmony.analysis[0] and self._left > 0:
            self._part = Part.THOUGHT
            self._forced = harmony.analysis[1:]
        else:
            self._answer(token_id)

    def _spend(self, tokens: int) -> None:
        self._left -= tokens
        if self._part is Part.THOUGHT and self._left <= 0:
            self._end_thought((self._harmony.end, *self._harmony.next_message))

    def _end_thought(self, forced: tuple[int, ...]) -> None:
        self._part = Part.HEADER
        self._forced = forced
        self._left = 0

    def _answer(self, token: int) -> None:
        matcher = self._matcher
        if matcher is None:
            if self._part is Part.HEADER and token == self._harmony.final[0]:
                self._forced = self._harmony.final[1:]
        elif not (
            matcher.is_accepting()
            if token in self._tokenizer.stop_ids
            else matcher.try_consume_tokens([token])
        ):
            check_matcher(matcher)
            raise ValueError(f"token {token} is not allowed here")
        self._part = Part.ANSWER
