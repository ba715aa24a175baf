"""A plain request to a plain response, for every protocol and transport."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Self

from strata import Model
from strata._conversation.threads import FOR_PROMPTS
from strata._runtime import deadline_for
from strata._serving.anthropic import common as anthropic
from strata._serving.anthropic.messages import Message, count_tokens
from strata._serving.errors import ApiError, as_api_error
from strata._serving.exchange import Exchange
from strata._serving.fields import Fields, Json
from strata._serving.openai import common as openai
from strata._serving.openai.chat import ChatCompletion
from strata._serving.openai.responses import ModelResponse
from strata._serving.openai.text import TextCompletion
from strata._serving.openai.tokenize import detokenize, tokenize
from strata._serving.retrieval import Embeddings, Reranking, Retrieval
from strata._serving.run import EventStream, Outcome, Run
from strata._serving.status import Status

# What POST leads to: an exchange with the model, or the answer itself.
ENDPOINTS: dict[str, Callable[[Model, Fields], Exchange | Json]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": ModelResponse,
    "/v1/messages": Message,
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/v1/tokenize": tokenize,  # where a client whose base is /v1 can reach them
    "/v1/detokenize": detokenize,
}
RETRIEVALS: dict[str, Callable[[Model, Fields, float], Retrieval]] = {
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Reranking,
}
MODEL_PATHS = (*ENDPOINTS, *RETRIEVALS)


class Request(NamedTuple):
    method: str
    path: str
    body: bytes = b""
    names_anthropic: bool = False  # it has the header `anthropic-version`
    timeout: float | None = None

    @property
    def needs_model(self) -> bool:
        return self.method == "POST" and self.path in MODEL_PATHS

    @property
    def is_anthropic(self) -> bool:
        return self.path.startswith("/v1/messages") or (self.names_anthropic and self.path not in MODEL_PATHS)


class Response(NamedTuple):
    status: int
    body: bytes | EventStream
    outcome: Outcome
    media_type: str = "application/json"

    @classmethod
    def of(cls, content: Json, outcome: Outcome | None = None) -> Self:
        return cls(200, json.dumps(content).encode(), outcome or Outcome())

    @classmethod
    def refusal(cls, request: Request, error: ApiError) -> Self:
        content = (anthropic if request.is_anthropic else openai).error_body(error)
        return cls(error.status, json.dumps(content).encode(), Outcome(error=error))

    @property
    def headers(self) -> dict[str, str]:
        if isinstance(self.body, EventStream):
            return {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        return {"content-type": self.media_type, "content-length": str(len(self.body))}


def respond(model: Model, request: Request) -> Response:
    """Whatever is wrong with the request shows in the status. The caller must close an `EventStream`."""
    if not request.needs_model:
        return look_up(partial(Status.of, model), request)
    started = False
    try:
        run = _read(model, request)
        if isinstance(run, Retrieval):
            started = True
            return Response(200, run.answer(), Outcome())
        if isinstance(run, Response):
            return run
        with ExitStack() as cleanup:
            cleanup.callback(run.close)
            run.start()
            started = True
            while not (run.exchange.query.streaming or run.is_over):
                run.step()
            return _response(run, cleanup)
    except Exception as error:
        return Response.refusal(request, as_api_error(error, started=started))


async def respond_async(model: Model, request: Request) -> Response:
    """`respond`, without blocking the event loop. Cancelling it stops the compute."""
    if not request.needs_model:
        return look_up(partial(Status.of, model), request)
    started = False
    try:
        run = await FOR_PROMPTS.run(partial(_read, model, request))
        if isinstance(run, Retrieval):
            started = True
            return Response(200, await run.answer_async(), Outcome())
        if isinstance(run, Response):
            return run
        with ExitStack() as cleanup:
            cleanup.callback(run.close)
            await run.start_async()
            started = True
            while not (run.exchange.query.streaming or run.is_over):
                await run.step_async()
            return _response(run, cleanup)
    except Exception as error:
        return Response.refusal(request, as_api_error(error, started=started))


def _read(model: Model, request: Request) -> Run | Retrieval | Response:
    try:
        fields = Fields(json.loads(request.body))
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if request.path in RETRIEVALS:
        return RETRIEVALS[request.path](model, fields, deadline_for(request.timeout))
    result = ENDPOINTS[request.path](model, fields)
    return Run(result, request.timeout, Outcome()) if isinstance(result, Exchange) else Response.of(result)


def _response(run: Run, cleanup: ExitStack) -> Response:
    if answers := run.answers:
        return Response.of(run.exchange.whole(answers), run.outcome)
    events = EventStream(run)
    cleanup.pop_all()
    return Response(200, events, run.outcome)


def look_up(get_status: Callable[[], Status], request: Request) -> Response:
    """For a request that does not need the model."""
    try:
        return Response.of(_describe(get_status(), request))
    except Exception as error:
        return Response.refusal(request, as_api_error(error, started=True))


def _describe(status: Status, request: Request) -> Json:
    protocol = anthropic if request.is_anthropic else openai
    match request.method, request.path.split("/", 3)[1:]:
        case "GET" | "HEAD", ["health"]:
            return {"status": "ok"}
        case "GET", ["v1", "status"]:
            about = {"model": status.name, "loaded": status.loaded, "max_context": status.context}
            return {"status": "ok"} | about | dataclasses.asdict(status.stats)
        case "GET", ["v1", "models"]:
            return dict(protocol.model_list(status))
        case "GET", ["v1", "models", status.name]:
            return dict(protocol.model_entry(status))
    raise ApiError(f"strata does not answer {request.method} {request.path}", status=404, code="not_found")
