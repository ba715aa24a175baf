"""Single calls to a Model, made from many threads, that can all be stopped at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

from strata._binding.engine import Tokens
from strata._conversation.choice import Choice
from strata._conversation.history import History
from strata._conversation.options import ChatOptions
from strata._conversation.stream import Stream
from strata._errors import (
    BusyError,
    ClosedError,
    ContextOverflowError,
    OutOfMemoryError,
    SchemaError,
    TemplateError,
)
from strata._events import Message, Reply, Usage
from strata._model import Model
from strata._scheduling import Job, Pin
from strata.batch._rows import Cost, Outcome

# These are one request's own. Any other error would strike every row, and ends the job.
ROW_ERRORS = (BusyError, ContextOverflowError, OutOfMemoryError, SchemaError, TemplateError, TimeoutError)


def chosen(odds: dict[str, float], cost: Cost) -> Outcome:
    """A tie goes by the alphabet, and so not by the order of the choices."""
    return Outcome(max(sorted(odds), key=odds.__getitem__), probabilities=odds, cost=cost)


class Calls:
    def __init__(self, model: Model, options: ChatOptions) -> None:
        self._model = model
        self._runtime = model._runtime
        self._options = options
        self._live: set[Job | Stream] = set()
        self._stopped = False

    def stop(self) -> None:
        """Calls in progress, and any that follow, raise `ClosedError`."""
        self._stopped = True
        for call in self._live.copy():
            if isinstance(call, Stream):
                call.cancel()
            else:
                self._runtime.scheduler.cancel(call)

    def _check_going(self) -> None:
        if self._stopped:
            raise ClosedError("the job was stopped")

    @contextmanager
    def _stoppable(self, call: Job | Stream) -> Iterator[None]:
        self._live.add(call)
        try:
            self._check_going()
            yield
            self._check_going()
        finally:
            self._live.discard(call)

    def _run(self, job: Job) -> tuple[int, Cost]:
        """The tokens that it read, and its seconds."""
        with self._stoppable(job):
            self._runtime.run(job)
        assert job.started_at is not None
        assert job.finished_at is not None
        waited = job.started_at - job.submitted_at
        worked = job.finished_at - job.started_at
        return len(job.prompt) - job.cached, Cost(queue_seconds=waited, prompt_seconds=worked)

    def read(self, prefix: Tokens, pin: Pin) -> Cost:
        """The cost is to be added to one question's, which will count these tokens as cached."""
        self._runtime.check_ids(prefix, rendered=True)
        sights = self._runtime.sights(prefix, [])
        read, cost = self._run(
            Job(prompt=prefix, sights=sights, marks=self._runtime.marks(prefix)[:1], pin=pin)
        )
        return cost + Cost(Usage(0, -read, 0))

    def choose(self, messages: list[Message], choices: Sequence[str]) -> Outcome:
        cost = Cost()
        try:
            choice = Choice(History(self._runtime, messages, self._options), None, choices, {})
            for job in choice.jobs:
                read, seconds = self._run(job)
                cost += seconds + Cost(Usage(len(job.prompt), len(job.prompt) - read, 0))
        except ROW_ERRORS as error:
            return Outcome(error=str(error), cost=cost)
        return chosen(choice.probabilities(), cost)

    def chat(self, messages: list[Message], **overrides: Unpack[ChatOptions]) -> Outcome:
        """The answer is the reply's text."""
        options: ChatOptions = {**self._options, **overrides}
        try:
            stream = self._model.stream(messages, **options)
            with self._stoppable(stream), stream:
                for _ in stream:
                    pass
        except ROW_ERRORS as error:
            return Outcome(error=str(error))
        reply = stream.reply
        timings = reply.timings
        cost = Cost(reply.usage, timings.queue_seconds, timings.prompt_seconds, timings.decode_seconds)
        text = reply.text.strip()
        if reply.finish_reason == "length":
            return Outcome(error=self._explain_cut(reply), cut_off=True, words=text, cost=cost)
        return (
            Outcome(text, words=text, cost=cost) if text else Outcome(error="the answer is empty", cost=cost)
        )

    def _explain_cut(self, reply: Reply) -> str:
        written = reply.usage.completion_tokens
        limit = "max_tokens" if written == self._options.get("max_tokens") else "context"
        return f"the answer was cut off after {written:,} tokens, by {limit}: {reply.text!r:.200}"
