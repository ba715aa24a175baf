"""Errors and the list of models, as Anthropic's clients expect them."""

from strata import ContextOverflowError
from strata._serving.errors import ApiError
from strata._serving.fields import Json
from strata._serving.status import Status

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if isinstance(overflow := error.__cause__, ContextOverflowError):
        # Claude Code looks for these words, and then shortens its history.
        message = f"prompt is too long: {overflow.needed} tokens > {overflow.limit} maximum"
    body: Json = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}
    if error.param == "thread":  # on this code, the official tool runner goes on without one
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def model_entry(status: Status) -> Json:
    return {
        "type": "model",
        "id": status.name,
        "display_name": status.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": status.context,
        "max_tokens": status.context,
    }


def model_list(status: Status) -> Json:
    return {"data": [model_entry(status)], "has_more": False, "first_id": status.name, "last_id": status.name}
