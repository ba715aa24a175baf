"""The OpenAI protocol over a `Model`: as the official client with no socket, or as an ASGI application."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from strata import Model
from strata._serving import MAX_REQUESTS
from strata._serving.extras import needing_extra
from strata._support.arguments import check_number

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

__all__ = ["app", "async_client", "client"]


def client(model: Model) -> "OpenAI":
    """The official client, answered in this process. Closing it leaves `model` open."""
    with needing_extra("openai"):
        from openai import OpenAI

        from strata._serving.transport import CLIENT_SETTINGS, ORIGIN, http_client
    return OpenAI(base_url=f"{ORIGIN}/v1", http_client=http_client(model), **CLIENT_SETTINGS)


def async_client(model: Model) -> "AsyncOpenAI":
    """`client`, for asyncio and trio."""
    with needing_extra("openai"):
        from openai import AsyncOpenAI

        from strata._serving.transport import CLIENT_SETTINGS, ORIGIN, async_http_client
    return AsyncOpenAI(base_url=f"{ORIGIN}/v1", http_client=async_http_client(model), **CLIENT_SETTINGS)


def app(
    model: Model,
    *,
    api_key: str | None = None,
    max_body: int = 32 << 20,
    max_requests: int = MAX_REQUESTS,
    allow_origins: Iterable[str] = (),
    allow_hosts: Iterable[str] | None = None,
) -> "Starlette":
    """An ASGI application, to serve or to mount. It answers Anthropic's Messages API too.

    Args:
        api_key: if given, every request but `/health` must bear it.
        max_body: the most bytes in a request's body.
        max_requests: the most requests that may be running or queued. One more gets a 429.
        allow_origins: the web pages that may call it, such as "http://localhost:3000", or "*" for all.
        allow_hosts: without a key, the host names that it answers to besides `localhost`. None: no others
            if it is served by itself on loopback, and any if it is mounted or on another address.
    """
    max_body = check_number("max_body", max_body, int, 0, math.inf)
    max_requests = check_number("max_requests", max_requests, int, 1, math.inf)
    with needing_extra("serve"):
        from strata._serving.access import Access
        from strata._serving.residence import Resident
        from strata._serving.server import make_app
    return make_app(Resident(model), Access(api_key, allow_origins, allow_hosts), max_body, max_requests)
