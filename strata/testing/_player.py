"""A backend that computes nothing, and writes the logits that a script calls for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata._binding.native import lib
from strata._scheduling import Job, shared_length
from strata.backends import Backend, Kernel, Op, Step
from strata.testing._blank import END, VOCABULARY, spell

_CERTAIN = 1e6  # a logit that no sensible temperature or penalty overturns


@dataclass(slots=True)
class _Play:
    """A prompt and its reply, of which the first `served` tokens are behind it."""

    tokens: NDArray[np.int32]
    served: int

    def continues(self, tokens: NDArray[np.int32]) -> bool:
        """The last verification batch may be asked for twice, since a step that is aborted runs again."""
        length = len(tokens)
        in_reach = self.served - lib.STRATA_WINDOW_ROWS <= length <= self.served and length < len(self.tokens)
        return in_reach and np.array_equal(self.tokens[:length], tokens)

    def after(self, tokens: NDArray[np.int32]) -> int:
        if not self.continues(tokens):  # a wrong draft, whose logits are never used
            return END
        self.served = len(tokens) + 1
        return int(self.tokens[len(tokens)])


class Player(Backend):
    """`reply_to` is called once for each request, with its prompt, and gives the reply's tokens."""

    def __init__(self, reply_to: Callable[[list[int]], list[int]]) -> None:
        self._reply_to = reply_to
        self.running: Callable[[], list[Job]] = list
        self._plays: list[_Play] = []  # the newest first
        self._next: list[int] = []

    def prepare(self, op: Op) -> Kernel:
        if op.kind == "embed":  # the one op that sees tokens
            return self._choose
        return self._write_logits if op.width == VOCABULARY else lambda step: None

    def _choose(self, step: Step) -> None:
        self._next = []
        for span in step.spans:
            rows = [row for row in step.output_rows.tolist() if span.rows.start <= row < span.rows.stop]
            prefixes = [span.tokens[: span.position + row - span.rows.start + 1] for row in rows]
            if span.rows.start < step.decode_rows:  # one token, and its drafts
                self._next += map(self._find(prefixes[0]).after, prefixes)
                continue
            for prompt in prefixes:
                if not self._is_request(prompt):
                    self._next.append(END)
                    continue
                whole = np.array([*prompt, *self._reply_to(prompt.tolist())], np.int32)
                self._plays.insert(0, _Play(whole, served=len(prompt)))
                self._next.append(self._plays[0].after(prompt))

    def _is_request(self, tokens: NDArray[np.int32]) -> bool:
        """Whether a request uses the logits after `tokens`. A chunk's are computed only as a check."""
        return any(
            shared_length(job.prompt, tokens) == len(tokens) > len(job.prompt) - job.outputs
            for job in self.running()
        )

    def _find(self, tokens: NDArray[np.int32]) -> _Play:
        if plays := [play for play in self._plays if play.continues(tokens)]:
            # Requests that are alike so far can be told apart only by how far each has come.
            return min(plays, key=lambda play: play.served != len(tokens))
        raise AssertionError(
            f"the request's constraints rule out its scripted reply, at {spell(tokens[-40:])!r}"
        )

    def _write_logits(self, step: Step) -> None:
        step.out[:] = 0
        step.out[:, END] = -_CERTAIN  # a reply that is forced off its script must not just end
        step.out[np.arange(len(self._next)), self._next] = _CERTAIN
