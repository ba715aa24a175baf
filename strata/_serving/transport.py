"""A transport for the official clients, which calls the protocol where another would open a socket."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import httpx2

from strata import Model
from strata._serving.dispatch import Request, Response, respond, respond_async
from strata._serving.run import EventStream

ORIGIN = "http://strata.invalid"
# No network lies between, so nothing is worth a retry, and a slow reply is no sign of a lost one.
CLIENT_SETTINGS: dict[str, Any] = {"api_key": "unused", "max_retries": 0, "timeout": None}


def http_client(model: Model) -> httpx2.Client:
    return httpx2.Client(transport=_Transport(model))


def async_http_client(model: Model) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Transport(model))


class _Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, model: Model) -> None:
        self._model = model

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with _client_timeouts():
            return _wrap(respond(self._model, _unwrap(request, request.read())))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with _client_timeouts():
            return _wrap(await respond_async(self._model, _unwrap(request, await request.aread())))


def _unwrap(request: httpx2.Request, body: bytes) -> Request:
    timeout = request.extensions.get("timeout", {}).get("read")
    return Request(request.method, request.url.path, body, "anthropic-version" in request.headers, timeout)


def _wrap(response: Response) -> httpx2.Response:
    body = response.body
    stream = _Body(body) if isinstance(body, EventStream) else httpx2.ByteStream(body)
    return httpx2.Response(response.status, headers=response.headers, stream=stream)


@contextmanager
def _client_timeouts() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise httpx2.ReadTimeout(str(error)) from error


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, events: EventStream) -> None:
        self._events = events

    def __iter__(self) -> Iterator[bytes]:
        with _client_timeouts():
            yield from self._events

    def __aiter__(self) -> Self:  # an async generator would be left unfinished by a reader that stops early
        return self

    async def __anext__(self) -> bytes:
        with _client_timeouts():
            return await anext(self._events)

    def close(self) -> None:
        self._events.close()

    async def aclose(self) -> None:
        self._events.close()
