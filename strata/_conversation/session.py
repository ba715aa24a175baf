"""Conversations. `Session` and `AsyncSession` mirror each other name for name."""

import contextvars
import copy
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Self, Unpack

from strata._conversation.agent import Invocation, run_steps
from strata._conversation.choice import Choice
from strata._conversation.history import History, Input
from strata._conversation.options import ChatOptions
from strata._conversation.stream import Stream, finish, finish_async
from strata._conversation.threads import in_thread
from strata._events import Message, Reply
from strata._scheduling import Job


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

    def run(self, message: Input = None, *, max_steps: int = 16, **options: Unpack[ChatOptions]) -> Reply:
        """Chat, and call the model's tools, until it answers or has replied `max_steps` times.

        Each result joins the history at once. After an interruption the same call carries on from there.
        """
        with closing(run_steps(self._history, message, max_steps, options)) as steps:
            for step in steps:
                if isinstance(step, Stream):
                    reply = finish(step)
                elif step.is_async:
                    _run_on_own_loop(step)
                else:
                    step.run()
        return reply

    def choose(
        self, question: Input, options: Sequence[str], *, timeout: float | None = None
    ) -> dict[str, float]:
        """How likely the model is to answer with each of `options`, given that it picks one. Adds no turn."""
        choice = Choice(self._history, question, options, {} if timeout is None else {"timeout": timeout})
        for job in choice.jobs:
            self._history.runtime.run(job)
        return choice.probabilities()

    def prefill(self, *, timeout: float | None = None) -> None:
        """Read the history now, so that the next turn, here or in a fork, starts at once."""
        with self._history.exclusive():
            self._history.runtime.run(self._history.prefill_job(timeout))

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
        self, message: Input = None, *, max_steps: int = 16, **options: Unpack[ChatOptions]
    ) -> Reply:
        with closing(run_steps(self._history, message, max_steps, options)) as steps:
            for step in steps:
                if isinstance(step, Stream):
                    reply = await finish_async(step)
                elif step.is_async:
                    await step.run_async()
                else:
                    await _run_to_the_end(step)
        return reply

    async def choose(
        self, question: Input, options: Sequence[str], *, timeout: float | None = None
    ) -> dict[str, float]:
        limit = {} if timeout is None else {"timeout": timeout}
        choice = await in_thread(partial(Choice, self._history, question, options, limit))
        for job in choice.jobs:
            await self._run_job(job)
        return await in_thread(choice.probabilities)

    async def prefill(self, *, timeout: float | None = None) -> None:
        with self._history.exclusive():
            await self._run_job(await in_thread(partial(self._history.prefill_job, timeout)))

    async def save(self, path: str | os.PathLike[str]) -> None:
        await in_thread(partial(self._history.save, path))

    async def _run_job(self, job: Job) -> None:
        try:
            await in_thread(partial(self._history.runtime.run, job))
        finally:
            self._history.runtime.scheduler.cancel(job)


def _run_on_own_loop(invocation: Invocation) -> None:
    """On another thread, since this one may be inside a loop already, as in a notebook."""
    import anyio

    with ThreadPoolExecutor(1) as pool:
        pool.submit(anyio.run, invocation.run_async).result()


async def _run_to_the_end(invocation: Invocation) -> None:
    """A thread cannot be stopped, so even a cancelled run waits for the tool's result and records it."""
    import anyio

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(contextvars.copy_context().run, invocation.run)
        try:
            await in_thread(done.result)
        finally:
            with anyio.CancelScope(shield=True):
                await in_thread(done.result)
