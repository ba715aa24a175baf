"""A plain request to a plain response, for every transport."""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple, Self

from strata import Done, Event, Model, Progress, Reasoning, Stream, Text
from strata.openai._completions import ChatCompletion, TextCompletion
from strata.openai._errors import ApiError, as_api_error
from strata.openai._exchange import Exchange
from strata.openai._fields import Fields, Json
from strata.openai._parameters import HARMLESS, NEUTRAL
from strata.openai._responses import ModelResponse

_EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": ModelResponse,
}


class Request(NamedTuple):
    method: str
    path: str
    body: bytes
    timeout: float | None = None


class Response(NamedTuple):
    status: int
    body: "bytes | EventStream"

    @classmethod
    def of(cls, content: Json, status: int = 200) -> Self:
        return cls(status, json.dumps(content).encode())

    @classmethod
    def refusal(cls, error: ApiError) -> Self:
        return cls.of({"error": error.json}, error.status)

    @property
    def headers(self) -> dict[str, str]:
        if isinstance(self.body, EventStream):
            return {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        return {"content-type": "application/json", "content-length": str(len(self.body))}


def respond(model: Model, request: Request) -> Response:
    """Whatever is wrong with the request shows in the status. The caller must close an `EventStream`."""
    started = False
    try:
        if request.method != "POST":
            return Response.of(_look_up(model, request))
        exchange, stream = _open(model, request)
        with ExitStack() as running:
            running.enter_context(stream)
            started = True
            if exchange.streaming:
                return Response(200, EventStream(exchange, stream, running.pop_all()))
            for _ in stream:
                pass
        return Response.of(exchange.whole(exchange.settle(stream.reply)))
    except Exception as error:
        return Response.refusal(as_api_error(error, started=started))


async def respond_async(model: Model, request: Request) -> Response:
    """`respond`, without blocking the event loop. Cancelling it stops the compute."""
    started = False
    try:
        if request.method != "POST":
            return Response.of(_look_up(model, request))
        exchange, stream = _open(model, request)
        with ExitStack() as running:
            running.push(await stream.__aenter__())  # leaving a stream never waits, so it needs no `await`
            started = True
            if exchange.streaming:
                return Response(200, EventStream(exchange, stream, running.pop_all()))
            async for _ in stream:
                pass
        return Response.of(exchange.whole(exchange.settle(stream.reply)))
    except Exception as error:
        return Response.refusal(as_api_error(error, started=started))


def _open(model: Model, request: Request) -> tuple[Exchange, Stream]:
    if request.path not in _EXCHANGES:
        raise _not_found(request)
    try:
        fields = Fields(json.loads(request.body))
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    exchange = _EXCHANGES[request.path](model, fields)
    exchange.stream_options.refuse_rest(
        harmless=["include_obfuscation", "include_usage", "reasoning_summary_delivery"]
    )
    fields.refuse_rest(HARMLESS, NEUTRAL)
    return exchange, model.stream(exchange.prompt, timeout=request.timeout, **exchange.options)


def _look_up(model: Model, request: Request) -> Json:
    model.session().close()  # raises if the model is closed
    description = {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "max_context": model.context,
    }
    match request.method, request.path.split("/", 3)[1:]:
        case "GET" | "HEAD", ["health"]:
            return {"status": "ok"}
        case "GET", ["v1", "status"]:
            status = {"status": "ok", "model": model.name, "loaded": True, "max_context": model.context}
            return status | dataclasses.asdict(model.stats)
        case "GET", ["v1", "models"]:
            return {"object": "list", "data": [description]}
        case "GET", ["v1", "models", model.name]:
            return description
    raise _not_found(request)


def _not_found(request: Request) -> ApiError:
    return ApiError(f"strata does not answer {request.method} {request.path}", status=404, code="not_found")


class EventStream:
    """A running request as server-sent events, for sync and async readers. Closing it stops the compute."""

    def __init__(self, exchange: Exchange, stream: Stream, running: ExitStack) -> None:
        self._exchange = exchange
        self._stream = stream
        self._running = running
        self._opening = _frame(exchange.begin())

    def close(self) -> None:
        self._running.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def _take_opening(self) -> bytes:
        opening = self._opening
        self._opening = b""
        return opening

    def __next__(self) -> bytes:
        try:
            return self._take_opening() or self._encode(next(self._stream))
        except StopIteration:
            raise
        except Exception as error:
            return self._fail(error)

    async def __anext__(self) -> bytes:
        try:
            return self._take_opening() or self._encode(await anext(self._stream))
        except StopAsyncIteration:
            raise
        except Exception as error:
            return self._fail(error)

    def _encode(self, event: Event) -> bytes:
        exchange = self._exchange
        match event:
            case Progress(done=done, total=total) if done < total:
                # A comment, which keeps proxies from closing the connection.
                return f": read {done} of {total} tokens\n\n".encode()
            case Reasoning() | Text():
                return _frame(exchange.write(event))
            case Done(reply) if reply.finish_reason != "cancelled":
                settled = exchange.settle(reply)  # calls wait until now, when it is known if one was cut off
                rest = settled.text.removeprefix(reply.text)
                events = list(exchange.write(Text(rest))) if rest else []
                events += exchange.end(settled)
                return _frame(events) + exchange.farewell
        return b""

    def _fail(self, error: Exception) -> bytes:
        self.close()
        return _frame(self._exchange.fail(as_api_error(error, started=True)))


def _frame(events: Iterable[Json]) -> bytes:
    lines = []
    for event in events:
        if "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines).encode()
