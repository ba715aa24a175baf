"""The tokens that one reply may go on with, step by step."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._chat.dialect import Phase, Thoughts
from strata._errors import SchemaError
from strata._text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask: TypeAlias = NDArray[np.uint32]


class _State(NamedTuple):
    phase: Phase
    thought: int = 0  # tokens spent on reasoning
    forced: tuple[int, ...] = ()  # tokens that must come next


class LogitMasker:
    """Leaves reasoning free, up to a budget, and holds the answer to a grammar. For one thread at a time."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        thoughts: Thoughts | None,
        thought_mask: Mask,
        phase: Phase,
        matcher: "LLMatcher | None",
        budget: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._thought_mask = thought_mask
        self._matcher = matcher
        self._budget = budget
        self._opener = self._closer = -1
        self._gap: tuple[int, ...] = ()
        self._closing: tuple[int, ...] = ()
        if thoughts:
            self._opener, self._closer = thoughts.opener, thoughts.closer
            self._gap = tuple(tokenizer.encode_continuation(thoughts.after_closer))
            self._closing = (*tokenizer.encode_continuation(thoughts.before_closer), self._closer, *self._gap)
        self._state = self._thinking(0) if phase is Phase.THOUGHT else _State(phase)

    @property
    def finished(self) -> bool:
        """Whether every later mask is None, so that the engine need not ask again."""
        state = self._state
        return self._matcher is None and state.phase is Phase.ANSWER and not state.forced

    def mask(self) -> Mask | None:
        """Bit `i % 32` of word `i // 32` allows token `i`; None allows all. Do not write to it."""
        state = self._state
        if state.forced:
            return _allow(np.zeros_like(self._thought_mask), state.forced[0])
        if state.phase is Phase.THOUGHT:
            return self._thought_mask
        if self._matcher is None:
            return None
        mask = np.empty_like(self._thought_mask)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            raise SchemaError(f"the answer cannot be constrained any further: {self._matcher.get_error()}")
        return _allow(mask, self._opener) if state.phase is Phase.UNDECIDED else mask

    def advance(self, token_id: int) -> None:
        """A token that cannot come next is a `ValueError`, and changes nothing."""
        self._state = self._after(self._state, token_id)

    def _after(self, state: _State, token: int) -> _State:
        if state.forced:
            if token == state.forced[0]:
                return state._replace(forced=state.forced[1:])
        elif state.phase is Phase.THOUGHT:
            if token == self._closer:
                return _State(Phase.ANSWER, forced=self._gap if self._matcher else ())
            if token not in self._tokenizer.stop_ids:
                return self._thinking(state.thought + 1)
        elif state.phase is Phase.UNDECIDED and token == self._opener:
            return self._thinking(0)
        elif self._matcher is None:
            blank = token < self._tokenizer.size and self._tokenizer.piece(token).isspace()
            return state if blank else _State(Phase.ANSWER)  # a thought may open after whitespace
        elif token in self._tokenizer.stop_ids:
            if self._matcher.is_accepting():
                return state
        elif self._matcher.try_consume_tokens([token]):
            return _State(Phase.ANSWER)
        raise ValueError(f"token {token} is not allowed here")

    def _thinking(self, spent: int) -> _State:
        return (
            _State(Phase.ANSWER, forced=self._closing)
            if spent == self._budget
            else _State(Phase.THOUGHT, spent)
        )


def _allow(mask: Mask, token: int) -> Mask:
    mask[token // 32] |= np.uint32(1 << token % 32)
    return mask
