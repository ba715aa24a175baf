"""Conversations. `Session` and `AsyncSession` mirror each other name for name."""

import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Self, Unpack

from strata._conversation.agent import MAX_STEPS, Run
from strata._conversation.choice import Choice
from strata._conversation.history import History, Input
from strata._conversation.options import ChatOptions, RunOptions
from strata._conversation.stream import Stream, finish, finish_async
from strata._conversation.threads import FOR_FILES, FOR_PROMPTS, within
from strata._events import Message, Reply


class BaseSession:
    """The calls that never wait, and so are not awaited."""

    def __init__(self, history: History) -> None:
        self._history = history

    @property
    def messages(self) -> list[Message]:
        """A copy of the history, as OpenAI-shaped dicts."""
        return copy.deepcopy(self._history.messages)

    def stream(self, message: Input = None, **options: Unpack[ChatOptions]) -> Stream:
        """Like `chat`, as events. The turn joins the history when `Done` is reached."""
        return self._history.stream(message, options)

    def stream_run(
        self, message: Input = None, *, max_steps: int = MAX_STEPS, **options: Unpack[RunOptions]
    ) -> Stream:
        """Like `run`, as events: those of each reply, a `ToolResult` for each call, and one `Done`."""
        return Stream(Run(self._history, message, max_steps, options, is_watched=True))

    def fork(self) -> Self:
        """An independent Session with the same history and options. No state is copied."""
        return type(self)(self._history.fork())

    def rewind(self, turns: int = 1) -> None:
        """Forget the last turns. A turn is a user's message and all that followed it."""
        self._history.rewind(turns)

    def close(self) -> None:
        """Let the Model evict this Session's state. Closing twice does nothing."""
        self._history.close()


class Session(BaseSession):
    """A conversation, from `Model.session`. A turn that fails or is interrupted leaves it as it was."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chat(self, message: Input = None, **options: Unpack[ChatOptions]) -> Reply:
        """Add text, a message or a list of messages, or nothing, and generate the assistant's reply."""
        return finish(self.stream(message, **options))

    def run(
        self, message: Input = None, *, max_steps: int = MAX_STEPS, **options: Unpack[RunOptions]
    ) -> Reply:
        """Chat, and call the model's tools, until it answers or has replied `max_steps` times.

        Each result joins the history at once. After an interruption the same call carries on from there.
        The reply is the last one, with the `usage` of them all.

        Args:
            approve: is asked before each call, and returns whether to make it.
            tool_timeout: the seconds after which a tool is given up on, and the model is told so.
            concurrent_tools: makes the calls of one reply side by side.
            on_tool_error: is given a call and what its tool raised, and returns what the model is told.
                By default that is the exception's type and message. If it raises, the run ends.
        """
        return finish(Stream(Run(self._history, message, max_steps, options, is_watched=False)))

    def choose(
        self, question: Input, options: Sequence[str], *, timeout: float | None = None
    ) -> dict[str, float]:
        """How likely the model is to answer with each of `options`, given that it picks one. Adds no turn."""
        deadline = self._history.deadline(timeout)
        choice = within(partial(Choice, self._history, question, options, {}, deadline), deadline)
        for job in choice.jobs:
            self._history.runtime.run(job)
        return choice.probabilities()

    def prefill(self, *, timeout: float | None = None) -> None:
        """Read the history now, so that the next turn, here or in a fork, starts at once."""
        with self._history.exclusive():
            deadline = self._history.deadline(timeout)
            job = within(partial(self._history.prefill_job, deadline), deadline)
            self._history.runtime.run(job)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history, the options and the model's state, for `Model.load_session`."""
        self._history.save(path)


class AsyncSession(BaseSession):
    """`Session` for asyncio and trio, from `Model.async_session`. It never blocks the event loop."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def chat(self, message: Input = None, **options: Unpack[ChatOptions]) -> Reply:
        return await finish_async(self.stream(message, **options))

    async def run(
        self, message: Input = None, *, max_steps: int = MAX_STEPS, **options: Unpack[RunOptions]
    ) -> Reply:
        return await finish_async(self.stream_run(message, max_steps=max_steps, **options))

    async def choose(
        self, question: Input, options: Sequence[str], *, timeout: float | None = None
    ) -> dict[str, float]:
        deadline = self._history.deadline(timeout)
        choice = await FOR_PROMPTS.run(
            partial(Choice, self._history, question, options, {}, deadline), deadline
        )
        for job in choice.jobs:
            await self._history.runtime.run_async(job)
        return await FOR_PROMPTS.run(choice.probabilities)

    async def prefill(self, *, timeout: float | None = None) -> None:
        with self._history.exclusive():
            deadline = self._history.deadline(timeout)
            job = await FOR_PROMPTS.run(partial(self._history.prefill_job, deadline), deadline)
            await self._history.runtime.run_async(job)

    async def save(self, path: str | os.PathLike[str]) -> None:
        await FOR_FILES.run(partial(self._history.save, path))
