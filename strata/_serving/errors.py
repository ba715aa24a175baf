"""Exceptions as the protocols report them."""

import logging

from strata import ClosedError, ContextOverflowError, OutOfMemoryError, SchemaError, TemplateError

logger = logging.getLogger("strata")

_KNOWN = {
    ContextOverflowError: (400, "context_length_exceeded"),
    SchemaError: (400, "invalid_schema"),
    TemplateError: (400, "invalid_prompt"),
    ClosedError: (503, "model_closed"),
    OutOfMemoryError: (503, "out_of_memory"),
}


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def as_api_error(error: Exception, *, started: bool) -> ApiError:
    """A `ValueError` or `TypeError` is the caller's fault only until the request has `started`."""
    # Only a client in this process sets a timeout, and it reports that in its own way.
    if isinstance(error, TimeoutError):
        raise error
    if isinstance(error, ApiError):
        return error
    for kind, (status, code) in _KNOWN.items():
        if isinstance(error, kind):
            known = ApiError(str(error), status=status, code=code)
            known.__cause__ = error
            return known
    if not started and isinstance(error, ValueError | TypeError | OverflowError | RecursionError):
        return ApiError(str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(str(error), status=500, code="server_error")
