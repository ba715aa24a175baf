"""Shapes that several of OpenAI's endpoints share."""

from strata import Reply
from strata._serving.errors import ApiError
from strata._serving.fields import Json
from strata._serving.status import Status


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def model_entry(status: Status) -> Json:
    return {
        "id": status.name,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "max_context": status.context,
    }


def model_list(status: Status) -> Json:
    return {"object": "list", "data": [model_entry(status)]}


def timings(reply: Reply) -> Json:
    """As llama.cpp's server reports them."""
    usage = reply.usage
    times = reply.timings
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prompt_tokens - usage.cached_tokens,
        "prompt_ms": 1000 * times.prompt_seconds,
        "prompt_per_second": times.prompt_rate,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * times.decode_seconds,
        "predicted_per_second": times.decode_rate,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
    }
