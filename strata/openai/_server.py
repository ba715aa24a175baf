"""The protocol over HTTP: the key, the body's limit, and connections that drop."""

import hmac
from contextlib import closing
from dataclasses import dataclass, field

import anyio
from starlette import requests
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from strata import Model
from strata.openai._errors import ApiError
from strata.openai._protocol import Request, Response, respond_async


def make_app(model: Model, api_key: str | None, max_body: int) -> Starlette:
    if api_key is not None and not api_key.strip():
        raise ValueError("the API key is empty")
    return Starlette(routes=[Route("/{path:path}", _Endpoint(model, api_key, max_body))])


@dataclass(frozen=True)
class _Endpoint:
    model: Model
    api_key: str | None = field(repr=False)
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request = await self._admit(requests.Request(scope, receive))
        except requests.ClientDisconnect:
            return
        except ApiError as error:
            return await _send(Response.refusal(error), send)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            await _send(await respond_async(self.model, request), send)
            tasks.cancel_scope.cancel()

    async def _admit(self, incoming: requests.Request) -> Request:
        path = "/" + incoming.path_params["path"]
        if path != "/health" and not self._is_authorized(incoming.headers.get("authorization", "")):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        body = bytearray()
        async for chunk in incoming.stream():
            body += chunk
            if len(body) > self.max_body:
                raise ApiError(
                    f"the body is over {self.max_body} bytes", status=413, code="request_too_large"
                )
        return Request(incoming.method, path, bytes(body))

    def _is_authorized(self, header: str) -> bool:
        scheme, _, key = header.encode("latin-1").partition(b" ")
        return self.api_key is None or (
            scheme.lower() == b"bearer" and hmac.compare_digest(key, self.api_key.encode())
        )


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _send(response: Response, send: Send) -> None:
    headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
    start = {"type": "http.response.start", "status": response.status, "headers": headers}
    if isinstance(response.body, bytes):
        await send(start)
        return await send({"type": "http.response.body", "body": response.body})
    with closing(response.body) as events:
        await send(start)
        async for data in events:
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body"})
