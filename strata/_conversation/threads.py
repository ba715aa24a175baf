"""Blocking calls from async code."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[[], T], *, abandon: bool = True) -> T:
    """With `abandon`, a cancellation returns at once and leaves `function` to finish unheard."""
    import anyio

    # A limiter of its own, so that waiting streams never use up the host application's threads.
    return await anyio.to_thread.run_sync(
        function, abandon_on_cancel=abandon, limiter=anyio.CapacityLimiter(1)
    )
