"""Conversations. `Session` and `AsyncSession` mirror each other name for name."""

import copy
import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Self, Unpack

from strata._conversation.agent import run_steps
from strata._conversation.choice import Choice
from strata._conversation.history import History, Input
from strata._conversation.invocation import Invocation, ToolErrorHandler
from strata._conversation.options import ChatOptions
from strata._conversation.stream import Stream, finish, finish_async
from strata._conversation.threads import FOR_FILES, FOR_PROMPTS, Task, within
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
        self,
        message: Input = None,
        *,
        max_steps: int = 16,
        on_tool_error: ToolErrorHandler | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """Chat, and call the model's tools, until it answers or has replied `max_steps` times.

        Each result joins the history at once. After an interruption the same call carries on from there.
        `on_tool_error(call, exception)` returns what the model is told when a tool raises; by default that is
        the exception's type and message. If it raises, the run ends.
        """
        with closing(run_steps(self._history, message, max_steps, on_tool_error, options)) as steps:
            for step in steps:
                if isinstance(step, Stream):
                    reply = finish(step)
                    continue
                if not step.is_async:
                    step.run()
                if step.is_async:
                    _run_on_own_loop(step)
        return reply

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
        self,
        message: Input = None,
        *,
        max_steps: int = 16,
        on_tool_error: ToolErrorHandler | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        with closing(run_steps(self._history, message, max_steps, on_tool_error, options)) as steps:
            for step in steps:
                if isinstance(step, Stream):
                    reply = await finish_async(step)
                    continue
                if not step.is_async:
                    await _run_to_the_end(step)
                if step.is_async:
                    await step.run_async()
        return reply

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


def _run_on_own_loop(invocation: Invocation) -> None:
    """On another thread, since this one may be inside a loop already, as in a notebook."""
    import anyio

    task = Task(partial(anyio.run, invocation.run_async))
    try:
        task.wait()
    finally:
        task.wait()  # after Ctrl-C too, so that the result is recorded
    task.result()


async def _run_to_the_end(invocation: Invocation) -> None:
    """A thread cannot be stopped, so even a cancelled run waits for the tool's result and records it."""
    import anyio

    task = Task(invocation.run)
    try:
        await task.wait_async()
    finally:
        with anyio.CancelScope(shield=True):
            await task.wait_async()
    task.result()
