"""The OpenAI protocol over a `Model`: as the official client with no socket, or as an ASGI application."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from strata import Model

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI
    from starlette.applications import Starlette

__all__ = ["app", "async_client", "client"]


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


def app(model: Model, *, api_key: str | None = None, max_body: int = 32 << 20) -> "Starlette":
    """An ASGI application, to serve or to mount.

    Args:
        api_key: if given, every request but `/health` must bear it.
        max_body: the most bytes in a request's body.
    """
    with _extra("serve"):
        from strata.openai._server import make_app
    return make_app(model, api_key, max_body)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"{error}: run `pip install 'strata-llm[{name}]'`"
        raise ModuleNotFoundError(advice, name=error.name) from error
