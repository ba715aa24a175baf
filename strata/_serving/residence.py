"""Where the server gets its model: one that stays open, or one that is open only while it is in use."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol

from strata import ClosedError, Model
from strata._serving.errors import ApiError
from strata._serving.status import Status

logger = logging.getLogger("strata.server")


class Residence(Protocol):
    def start(self) -> None:
        """On the event loop, once requests may come."""

    def status(self) -> Status: ...

    def use(self) -> AbstractAsyncContextManager[Model]:
        """The model, which stays open until the block ends."""

    def close(self) -> None: ...


class Resident:
    def __init__(self, model: Model) -> None:
        self._model = model

    def start(self) -> None:
        pass

    def status(self) -> Status:
        return Status.of(self._model)

    def use(self) -> AbstractAsyncContextManager[Model]:
        return nullcontext(self._model)

    def close(self) -> None:
        self._model.close()


class OnDemand:
    """Closes the model after `idle_seconds` without a request, and opens it for the next. For asyncio."""

    def __init__(self, model: Model, reopen: Callable[[], Model], idle_seconds: float) -> None:
        self._model: Model | None = model
        self._reopen = reopen
        self._idle_seconds = idle_seconds
        self._last_status = Status.of(model)
        self._users = 0
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        # A load or an unload. It is a task of its own, so that no client that leaves can cut it short.
        self._change: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._restart_timer()

    def status(self) -> Status:
        return Status.of(self._model) if self._model else self._last_status

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Model]:
        self._users += 1
        try:
            while self._model is None:
                if self._closed:
                    raise ClosedError("the Model is closed")
                if self._change is None or self._change.done():
                    self._change = asyncio.create_task(self._load())
                await asyncio.shield(self._change)
            yield self._model
        finally:
            self._users -= 1
            self._restart_timer()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._unload_if_idle)

    def _unload_if_idle(self) -> None:
        model = self._model
        if self._users or model is None:
            return
        stats = dataclasses.replace(model.stats, running=0, queued=0, state_bytes=0, resident_experts=0)
        self._last_status = Status(model.name, model.context, stats, loaded=False)
        self._model = None
        self._change = asyncio.create_task(self._unload(model))

    async def _unload(self, model: Model) -> None:
        await asyncio.to_thread(model.close)
        logger.info("unloaded %s after %g s without a request", model.name, self._idle_seconds)

    async def _load(self) -> None:
        try:
            model = await asyncio.to_thread(self._reopen)
        except Exception as error:  # another program may have taken the memory; the next request tries again
            logger.error("the model could not be loaded again: %s", error)
            reason = f"the model could not be loaded again: {error}"
            raise ApiError(reason, status=503, code="model_not_loaded") from error
        if self._closed:
            return model.close()
        self._model = model
        self._restart_timer()
        logger.info("loaded %s again", model.name)

    def close(self) -> None:
        self._closed = True
        if model := self._model:
            self._model = None
            model.close()
