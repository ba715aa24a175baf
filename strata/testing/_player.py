"""A backend that computes nothing, and writes the logits that a script calls for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.backends import Backend, Kernel, Op, Step
from strata.testing._blank import END, VOCABULARY, spell

_CERTAIN = 1e6  # a logit that no sensible temperature or penalty overturns


@dataclass(slots=True)
class _Play:
    """A prompt and its reply, of which the first `served` tokens are behind it."""

    tokens: NDArray[np.int32]
    served: int

    def continues(self, tokens: NDArray[np.int32]) -> bool:
        """The last token may be asked for twice, since a step that is aborted runs again."""
        length = len(tokens)
        in_reach = self.served - 1 <= length <= self.served and length < len(self.tokens)
        return in_reach and np.array_equal(self.tokens[:length], tokens)


class Player(Backend):
    """`reply_to` is called once for each request, with its prompt, and gives the reply's tokens."""

    def __init__(self, reply_to: Callable[[list[int]], list[int]]) -> None:
        self._reply_to = reply_to
        self._plays: list[_Play] = []  # the newest first
        self._next: list[int] = []

    def prepare(self, op: Op) -> Kernel:
        if op.kind == "embed":  # the one op that sees tokens
            return self._choose
        return self._write_logits if op.width == VOCABULARY else lambda step: None

    def _choose(self, step: Step) -> None:
        self._next = []
        for row in step.output_rows.tolist():
            span = next(span for span in step.spans if row < span.rows.stop)
            tokens = span.tokens[: span.position + row - span.rows.start + 1]
            if row >= step.decode_rows:
                whole = np.array([*tokens, *self._reply_to(tokens.tolist())], np.int32)
                self._plays.insert(0, _Play(whole, served=len(tokens)))
            self._next.append(self._after(tokens, drafted=row < step.decode_rows and row > span.rows.start))

    def _after(self, tokens: NDArray[np.int32], drafted: bool) -> int:
        if plays := [play for play in self._plays if play.continues(tokens)]:
            # Requests that are alike so far can be told apart only by how far each has come.
            play = min(plays, key=lambda play: play.served != len(tokens))
            play.served = len(tokens) + 1
            return int(play.tokens[len(tokens)])
        if drafted:  # a wrong guess, whose logits are never used
            return END
        raise AssertionError(
            f"the request's constraints rule out its scripted reply, at {spell(tokens[-40:])!r}"
        )

    def _write_logits(self, step: Step) -> None:
        step.out[:] = 0
        step.out[:, END] = -_CERTAIN  # a reply that is forced off its script must not just end
        step.out[np.arange(len(self._next)), self._next] = _CERTAIN
