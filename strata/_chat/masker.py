"""The tokens that one reply may go on with, step by step."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._chat.dialect import Phase, Thoughts
from strata._chat.parser import ReplyParser
from strata._errors import SchemaError
from strata._text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask: TypeAlias = NDArray[np.uint32]
WORD_BITS = 32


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
        text_mask: Mask,
        phase: Phase,
        matcher: "LLMatcher | None",
        budget: int | None,
        must_speak: bool,
        parser: ReplyParser | None,
    ) -> None:
        """`must_speak` holds the answer to `text_mask` until it has a token that is not whitespace.

        `parser` tells which closing marker ends the thought. Without one, the first does.
        """
        self._parser = parser
        self._tokenizer = tokenizer
        self._text_mask = text_mask
        self._matcher = matcher
        self._budget = budget
        self._opener = self._closer = -1  # no token
        self._gap: tuple[int, ...] = ()
        self._closing: tuple[int, ...] = ()
        if thoughts:
            self._opener = thoughts.opener
            self._closer = thoughts.closer
            self._gap = tuple(tokenizer.encode_continuation(thoughts.after_closer))
            self._closing = tuple(thoughts.closing(tokenizer))
        self._first_word_mask = text_mask.copy() if must_speak else None
        self._state = self._thinking(0) if phase is Phase.THOUGHT else _State(phase)

    @property
    def finished(self) -> bool:
        """Whether every later mask is None, so that the engine need not ask again."""
        is_free = self._matcher is None and self._first_word_mask is None
        return is_free and self._state.phase is Phase.ANSWER and not self._state.forced

    def mask(self) -> Mask | None:
        """Bit `i % 32` of word `i // 32` allows token `i`; None allows all. Do not write to it."""
        state = self._state
        if state.forced:
            return allow(np.zeros_like(self._text_mask), state.forced[0])
        if state.phase is Phase.THOUGHT:
            return None  # the end token too: the turn then closes the thought and goes on
        if self._matcher is None:
            return self._first_word_mask
        mask = np.empty_like(self._text_mask)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        check_matcher(self._matcher)
        if self._first_word_mask is not None:
            mask &= self._first_word_mask
        return allow(mask, self._opener) if state.phase is Phase.UNDECIDED else mask

    def advance(self, token_id: int) -> None:
        """A token that cannot come next is a `ValueError`, and changes nothing."""
        if self._parser and self._state.phase is not Phase.ANSWER:
            self._parser.push(token_id)
        self._state = self._after(self._state, token_id)
        if self._first_word_mask is None:
            return
        if self._is_blank(token_id):  # each only once, or a model that wants to stop would repeat it for ever
            self._first_word_mask[token_id // WORD_BITS] &= ~_bit(token_id)
        else:
            self._first_word_mask = None

    def _after(self, state: _State, token: int) -> _State:
        if state.forced:
            if token == state.forced[0]:
                return state._replace(forced=state.forced[1:])
        elif state.phase is Phase.THOUGHT:
            is_thinking = self._parser.is_thinking if self._parser else token != self._closer
            if is_thinking is None:  # to close it now could put a stray marker in the answer
                return _State(Phase.THOUGHT, state.thought + 1)
            if not is_thinking:
                return _State(Phase.ANSWER, forced=self._gap if self._matcher else ())
            return self._thinking(state.thought + 1)
        elif state.phase is Phase.UNDECIDED and token == self._opener:
            return self._thinking(0)
        elif self._matcher is None:
            return state if self._is_blank(token) else _State(Phase.ANSWER)  # a thought may open after it
        elif token in self._tokenizer.stop_ids:
            if self._matcher.is_accepting():
                return state
        elif self._matcher.try_consume_tokens([token]):
            return _State(Phase.ANSWER)
        else:
            check_matcher(self._matcher)
        raise ValueError(f"token {token} is not allowed here")

    def _thinking(self, spent: int) -> _State:
        if self._budget is not None and spent >= self._budget:
            return _State(Phase.ANSWER, forced=self._closing)
        return _State(Phase.THOUGHT, spent)

    def _is_blank(self, token: int) -> bool:
        return token < self._tokenizer.size and not self._tokenizer.piece(token).strip()


def check_matcher(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise SchemaError(f"the answer cannot be constrained any further: {matcher.get_error()}")


def _bit(token: int) -> np.uint32:
    return np.uint32(1 << token % WORD_BITS)


def allow(mask: Mask, token: int) -> Mask:
    mask[token // WORD_BITS] |= _bit(token)
    return mask
