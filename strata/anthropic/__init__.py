"""Anthropic's Messages API over a `Model`, as the official client with no socket.

Over HTTP, `strata serve` and `strata.openai.app` answer it.
"""

from typing import TYPE_CHECKING

from strata import Model
from strata._serving.extras import needing_extra

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic

__all__ = ["async_client", "client"]


def client(model: Model) -> "Anthropic":
    """The official client, answered in this process. Closing it leaves `model` open."""
    with needing_extra("anthropic"):
        from anthropic import Anthropic

        from strata._serving.transport import CLIENT_SETTINGS, ORIGIN, http_client
    return Anthropic(base_url=ORIGIN, http_client=http_client(model), **CLIENT_SETTINGS)


def async_client(model: Model) -> "AsyncAnthropic":
    """`client`, for asyncio and trio."""
    with needing_extra("anthropic"):
        from anthropic import AsyncAnthropic

        from strata._serving.transport import CLIENT_SETTINGS, ORIGIN, async_http_client
    return AsyncAnthropic(base_url=ORIGIN, http_client=async_http_client(model), **CLIENT_SETTINGS)
