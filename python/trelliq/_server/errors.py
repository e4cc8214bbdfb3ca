"""Why a request is turned down, and how each protocol says it."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from trelliq._errors import ArgumentError, CheckpointError, ContextError, Error, HubError, OutOfMemoryError

_MAX_MESSAGE = 2000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):  # noqa: N818
    """The message is for the client, and may quote its prompt. Only the status and the code are logged."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]}..."
        self.param = param
        self.code = code
        self.headers = {**_HEADERS.get(status, {}), **(headers or {})}


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextError):
        return Refusal(400, str(error), code="context_length_exceeded")
    if isinstance(error, ArgumentError | CheckpointError | HubError):
        return Refusal(400, str(error))
    if isinstance(error, OutOfMemoryError | MemoryError):
        return Refusal(503, str(error) or "The host ran out of memory. Try again, or send less.", code="out_of_memory")
    if isinstance(error, Error):
        return Refusal(500, str(error), code="engine_error")
    return Refusal(500, "The request met a bug in Trelliq. The server's log shows where.", code="internal_error")


def error_body(path: str, refusal: Refusal) -> dict[str, Any]:
    """In the form of the protocol that `path` belongs to. TabbyAPI's clients read `detail`."""
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    if path.startswith("/v1/messages"):
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}
    error = {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": error, "detail": refusal.message}


def error_response(path: str, refusal: Refusal) -> Response:
    return Response(json.dumps(error_body(path, refusal)), refusal.status, refusal.headers, "application/json")
