"""How a multi-token prediction (MTP) head is wired to the trunk, which is the same in every family.

The head is one more layer. Its slot t joins token t with the hidden state at t - 1, and predicts token t + 1.
"""

from abc import ABC, abstractmethod

from strata._binding.program import Program, Value, Weight
from strata.architectures._file import ModelFile


class Trunk(ABC):
    """A family's layers, which may be followed by a head."""

    streams = 1  # how many residual streams a hidden state has, side by side

    def __init__(self, file: ModelFile, p: Program) -> None:
        self.file = file
        self.p = p

    @abstractmethod
    def logits(self, hidden: Value, embedding: Weight, *, of_head: bool = False) -> None:
        """From the hidden state of every row, to the logits of the rows that are asked for."""

    @abstractmethod
    def store_head_state(self, slots: Value) -> None:
        """Only as much of the head's layer as fills its KV cache."""

    @abstractmethod
    def head_layer(self, slots: Value) -> Value:
        """All of the head's layer. Returns its hidden state."""

    def embed_rows(self, embedding: Weight, *, scale: float = 1.0, streams: int = 1) -> Value:
        """Each row's token, or the picture's row that it carries."""
        x = self.p.embed(embedding, scale=scale, streams=streams)
        placeholder = self.file.placeholder
        return x if placeholder is None else self.p.replace(x, placeholder=placeholder, streams=streams)

    def finish_with_head(self, hidden: Value, embedding: Weight) -> None:
        """Ends the trunk's program, and appends the program that drafts."""
        p = self.p
        # The trunk keeps the head's state up to date, so that the head only ever runs on drafts.
        self.store_head_state(self._slots(self.embed_rows(embedding), self._delay(hidden)))
        self.logits(hidden, embedding)
        p.begin_draft_head()
        # A new object, because the second program may use none of the values that this one has kept.
        type(self)(self.file, p)._draft(embedding)

    def _draft(self, embedding: Weight) -> None:
        tokens = self.p.embed(embedding, streams=self.streams)
        before = self._delay(tokens)  # only recalls, since one row's input is never its output
        (token,) = tokens.split(self.file.width)
        hidden = self.head_layer(self._slots(token, before))
        self._delay(hidden)  # only records, for the next draft
        self.logits(hidden, embedding, of_head=True)

    def _delay(self, x: Value) -> Value:
        return self.p.delay(x, state=self.p.state("hidden"))

    def _slots(self, token: Value, before: Value) -> Value:
        """The streams of `before` are normed as one whole, and then each is joined with the token."""
        file = self.file
        stem = file.head + "nextn."
        token = self.p.norm(token, file.weight(stem + "enorm", token.width))
        before = self.p.norm(before, file.weight(stem + "hnorm", before.width))
        joined = self.p.join(token, before, count=self.streams)
        return self.p.project(joined, file.weight(stem + "eh_proj", file.width, 2 * file.width))
