"""The OpenAI protocol over a `Model`: as the official client with no socket, or as an ASGI application."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from strata import Model
from strata._support.arguments import check_number

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

__all__ = ["app", "async_client", "client"]

_MAX_REQUESTS = 512  # each holds a socket, and a process may usually open 1,024 files


def client(model: Model) -> "OpenAI":
    """The official client, answered in this process. Closing it leaves `model` open."""
    with _extra("openai"):
        from strata.openai._clients import make_client
    return make_client(model)


def async_client(model: Model) -> "AsyncOpenAI":
    """`client`, for asyncio and trio."""
    with _extra("openai"):
        from strata.openai._clients import make_async_client
    return make_async_client(model)


def app(
    model: Model,
    *,
    api_key: str | None = None,
    max_body: int = 32 << 20,
    max_requests: int = _MAX_REQUESTS,
    allow_origins: Iterable[str] = (),
    allow_hosts: Iterable[str] | None = None,
) -> "Starlette":
    """An ASGI application, to serve or to mount.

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
    with _extra("serve"):
        from strata.openai._access import Access
        from strata.openai._server import make_app
    return make_app(model, Access(api_key, allow_origins, allow_hosts), max_body, max_requests)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"{error}: run `pip install 'strata-llm[{name}]'`"
        raise ModuleNotFoundError(advice, name=error.name) from error
