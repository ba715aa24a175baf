"""What an endpoint that generates must do: read a request, and write its replies."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from strata import Logprob, Model
from strata._serving.choice import Answer, Piece
from strata._serving.errors import ApiError
from strata._serving.fields import Fields, Json
from strata._serving.query import Query


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Exchange(ABC):
    """Making one reads the request into `query`. It does no I/O, and never runs the model."""

    farewell: ClassVar[bytes] = b""  # follows a stream's last event
    streams_later_calls: ClassVar[bool] = True

    def __init__(self, model: Model, fields: Fields) -> None:
        self.model = model
        self.query = Query(streaming=bool(fields.optional("stream", bool)))
        self.prompt_scores: list[list[Logprob]] = []  # if the query asks: for all but each one's first token

    @abstractmethod
    def whole(self, answers: Sequence[Answer]) -> Json:
        """The body of a response that is not streamed."""

    def begin(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def write(self, index: int, piece: Piece) -> Iterator[Json]:
        """The events for a piece of the choice `index`. An `ApiError` ends the stream."""

    def end(self, answers: Sequence[Answer]) -> Iterator[Json]:
        return iter(())

    def keep_alive(self) -> Iterator[Json]:
        """Events that say nothing, for clients to whom a comment is no sign of life."""
        return iter(())

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...
