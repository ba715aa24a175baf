"""The protocol over HTTP: CORS, the limits on requests, and connections that drop."""

from contextlib import closing

import anyio
from starlette import requests
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from strata import Model
from strata.openai._access import Access
from strata.openai._errors import ApiError
from strata.openai._protocol import Request, Response, respond_async


def make_app(model: Model, access: Access, max_body: int, max_requests: int) -> Starlette:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],  # the official clients send several of their own
        allow_private_network=True,
    )
    route = Route("/{path:path}", _Endpoint(model, access, max_body, max_requests))
    return Starlette(routes=[route], middleware=[cors] if access.origins else [])


class _Endpoint:
    def __init__(self, model: Model, access: Access, max_body: int, max_requests: int) -> None:
        self._model = model
        self._access = access
        self._max_body = max_body
        self._max_requests = max_requests
        self._requests = 0  # for replies, in progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            request = await self._admit(requests.Request(scope, receive))
        except requests.ClientDisconnect:
            return
        except ApiError as error:
            return await _send(Response.refusal(error), send)
        counts = request.method == "POST"
        self._requests += counts
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                await _send(await respond_async(self._model, request), send)
                tasks.cancel_scope.cancel()
        finally:
            self._requests -= counts

    async def _admit(self, incoming: requests.Request) -> Request:
        path = "/" + incoming.path_params["path"]
        self._access.check(incoming.scope, path)
        body = bytearray()
        async for chunk in incoming.stream():
            body += chunk
            if len(body) > self._max_body:
                raise ApiError(
                    f"the body is over {self._max_body} bytes", status=413, code="request_too_large"
                )
        if incoming.method == "POST" and self._requests >= self._max_requests:
            reason = f"{self._max_requests} requests are running or queued already"
            raise ApiError(reason, status=429, code="rate_limit_exceeded")
        return Request(incoming.method, path, bytes(body))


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
