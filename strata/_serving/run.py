"""An exchange while the model works on it, for sync and async readers."""

import json
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from strata import Done, Event, Progress, Reply, Stream
from strata._serving.choice import Answer, Choice, Piece
from strata._serving.errors import ApiError, as_api_error
from strata._serving.exchange import Exchange
from strata._serving.fields import Json
from strata._serving.prompt_scores import PromptScores


@dataclass(slots=True)
class Outcome:
    """What has become of a request, for the log and the metrics."""

    replies: list[Reply] = field(default_factory=list)
    error: ApiError | None = None


class Run:
    """Its choices are read in turn, an event at a time. Closing it stops the compute."""

    def __init__(self, exchange: Exchange, timeout: float | None, outcome: Outcome) -> None:
        self.exchange = exchange
        self.outcome = outcome
        self._deadline = None if timeout is None else time.perf_counter() + timeout
        self._streams: list[Stream] = []
        self._choices: list[Choice] = []
        self._unfinished: deque[int] = deque()
        self._answers: dict[int, Answer] = {}
        self._scores: PromptScores | None = None
        self._running = ExitStack()

    def start(self) -> None:
        """Raises whatever is wrong with the request."""
        self._start_scoring()
        for stream in self._make_streams():
            self._running.enter_context(stream)

    async def start_async(self) -> None:
        self._start_scoring()
        for stream in self._make_streams():
            self._running.push(await stream.__aenter__())  # leaving a stream never waits

    def _start_scoring(self) -> None:
        query = self.exchange.query
        if query.prompt_logprobs is None:
            return
        self._scores = PromptScores(
            self.exchange.model, query.prompts, query.prompt_logprobs, self._time_left()
        )
        self._running.callback(self._scores.close)
        self._scores.start()

    @property
    def is_scoring(self) -> bool:
        return self._scores is not None

    def _time_left(self) -> float | None:
        if self._deadline is None:
            return None
        left = self._deadline - time.perf_counter()
        if left <= 0:
            raise TimeoutError("the request did not finish within its timeout")
        return left

    def _make_streams(self) -> list[Stream]:
        exchange = self.exchange
        self._streams = exchange.query.streams(exchange.model, self._time_left())
        self._choices = [Choice(exchange.query, exchange.streams_later_calls) for _ in self._streams]
        self._unfinished.extend(range(len(self._streams)))
        return self._streams

    def close(self) -> None:
        self._unfinished.clear()
        self._running.close()

    @property
    def is_over(self) -> bool:
        return not self._unfinished

    @property
    def answers(self) -> list[Answer] | None:
        """None until every choice has finished."""
        if len(self._answers) < len(self._streams):
            return None
        return [self._answers[index] for index in range(len(self._streams))]

    def step(self) -> tuple[int, list[Piece]]:
        """Waits for the prompts' scores, or else for the next choice's next event."""
        if self._scores:
            self.exchange.prompt_scores = self._scores.wait()
            self._scores = None
            return 0, []
        index = self._unfinished[0]
        return index, self._take(index, next(self._streams[index], None))

    async def step_async(self) -> tuple[int, list[Piece]]:
        if self._scores:
            self.exchange.prompt_scores = await self._scores.wait_async()
            self._scores = None
            return 0, []
        index = self._unfinished[0]
        return index, self._take(index, await anext(self._streams[index], None))

    def _take(self, index: int, event: Event | None) -> list[Piece]:
        if event is None or self.is_over:  # it was closed meanwhile
            return []
        pieces = list(self._choices[index].feed(event))
        self._unfinished.rotate(-1)
        if isinstance(event, Done):
            self._unfinished.pop()
            answer = pieces[-1]
            assert isinstance(answer, Answer)
            self._answers[index] = answer
            self.outcome.replies.append(answer.reply)
        return pieces


class EventStream:
    """A started run as server-sent events. Closing it stops the compute."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._exchange = run.exchange
        self._has_begun = False

    def close(self) -> None:
        self._run.close()

    def keep_alive(self) -> bytes:
        """What to send after a silence."""
        if self._run.is_over:
            return b""
        return _frame(self._exchange.keep_alive()) or b": working\n\n"

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if self._run.is_over:
            raise StopIteration
        try:
            return self._take_opening() or self._encode(*self._run.step())
        except Exception as error:
            return self._fail(error)

    async def __anext__(self) -> bytes:
        if self._run.is_over:
            raise StopAsyncIteration
        try:
            return self._take_opening() or self._encode(*await self._run.step_async())
        except Exception as error:
            return self._fail(error)

    def _take_opening(self) -> bytes:
        if self._has_begun or self._run.is_scoring:  # an echo begins with the scores
            return b""
        self._has_begun = True
        return _frame(self._exchange.begin())

    def _encode(self, index: int, pieces: list[Piece]) -> bytes:
        data = b""
        for piece in pieces:
            data += _frame(self._exchange.write(index, piece))
            if isinstance(piece, Progress) and piece.stage == "prompt" and piece.done < piece.total:
                data += f": read {piece.done} of {piece.total} tokens\n\n".encode()  # a comment
        if answers := self._run.answers:
            data += _frame(self._exchange.end(answers)) + self._exchange.farewell
        return data

    def _fail(self, error: Exception) -> bytes:
        self.close()
        self._run.outcome.error = as_api_error(error, started=True)
        return _frame(self._exchange.fail(self._run.outcome.error))


def _frame(events: Iterable[Json]) -> bytes:
    lines = []
    for event in events:
        if "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines).encode()
