"""The protocols over HTTP: CORS, the limits on requests, and connections that drop or fall silent."""

import time
from contextlib import closing

import anyio
from starlette import requests
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from strata import StrataError
from strata._serving.access import Access
from strata._serving.dispatch import Request, Response, look_up, respond_async
from strata._serving.errors import ApiError, as_api_error
from strata._serving.monitor import Monitor
from strata._serving.residence import Residence
from strata._serving.run import EventStream, Outcome

_LONGEST_SILENCE = 2.0  # seconds; the default client of httpx gives up after five
_END = {"type": "http.response.body"}


def make_app(residence: Residence, access: Access, max_body: int, max_requests: int) -> Starlette:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],  # the official clients send several of their own
        allow_private_network=True,
    )
    route = Route("/{path:path}", _Endpoint(residence, access, max_body, max_requests))
    return Starlette(routes=[route], middleware=[cors] if access.origins else [])


class _Endpoint:
    def __init__(self, residence: Residence, access: Access, max_body: int, max_requests: int) -> None:
        self._residence = residence
        self._access = access
        self._max_body = max_body
        self._max_requests = max_requests
        self._monitor = Monitor(residence.status)
        self._requests = 0  # that need the model, in progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival = time.perf_counter()
        incoming = requests.Request(scope, receive)
        path = "/" + incoming.path_params["path"]
        request = Request(incoming.method, path, names_anthropic="anthropic-version" in incoming.headers)
        outcome = None
        try:
            self._access.check(scope, path)
            request = request._replace(body=await self._read_body(incoming))
            if request.needs_model:
                outcome = await self._use_model(request, receive, send)
            elif (request.method, path) == ("GET", "/metrics"):
                outcome = await _send(self._monitor.metrics(), send)
            else:
                outcome = await _send(look_up(self._residence.status, request), send)
        except (ApiError, StrataError) as error:
            outcome = await _send(Response.refusal(request, as_api_error(error, started=True)), send)
        except requests.ClientDisconnect:
            pass
        finally:
            client = incoming.client.host if incoming.client else "-"
            self._monitor.record(client, request, outcome, time.perf_counter() - arrival)

    async def _read_body(self, incoming: requests.Request) -> bytes:
        body = bytearray()
        async for chunk in incoming.stream():
            body += chunk
            if len(body) > self._max_body:
                raise ApiError(
                    f"the body is over {self._max_body} bytes", status=413, code="request_too_large"
                )
        return bytes(body)

    async def _use_model(self, request: Request, receive: Receive, send: Send) -> Outcome | None:
        """None if the client left first."""
        if self._requests >= self._max_requests:
            reason = f"{self._max_requests} requests are running or queued already"
            raise ApiError(reason, status=429, code="rate_limit_exceeded")
        outcome = None
        self._requests += 1
        try:
            async with self._residence.use() as model, anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                response = await respond_async(model, request)
                await _send_all_but_the_end(response, send)
                outcome = response.outcome
                tasks.cancel_scope.cancel()
        finally:
            self._requests -= 1
        if outcome:
            await send(_END)
        return outcome


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _send(response: Response, send: Send) -> Outcome:
    await _send_all_but_the_end(response, send)
    await send(_END)
    return response.outcome


async def _send_all_but_the_end(response: Response, send: Send) -> None:
    """Once the end is sent, `receive` reports a disconnect."""
    headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
    start = {"type": "http.response.start", "status": response.status, "headers": headers}
    if isinstance(response.body, bytes):
        await send(start)
        return await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with closing(response.body) as events:
        await send(start)
        await _EventSender(events, send).run()


class _EventSender:
    """A request may be queued, in a slow step of its prompt, or writing a call that is held back."""

    def __init__(self, events: EventStream, send: Send) -> None:
        self._events = events
        self._send = send
        self._in_order = anyio.Lock(fast_acquire=True)
        self._last_sent = time.perf_counter()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._break_silences)
            async for data in self._events:
                if data:
                    await self._write(data)
            tasks.cancel_scope.cancel()

    async def _break_silences(self) -> None:
        while True:
            await anyio.sleep(max(0, self._last_sent + _LONGEST_SILENCE - time.perf_counter()))
            if time.perf_counter() >= self._last_sent + _LONGEST_SILENCE:
                await self._write(self._events.keep_alive())

    async def _write(self, data: bytes) -> None:
        async with self._in_order:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._last_sent = time.perf_counter()
