"""Errors in OpenAI's shape."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # A message may quote the request.


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param and param[:_LONGEST_MESSAGE], status, code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Abandoned(Exception):
    """It ends the work for a request that has been cancelled."""


def too_long(message: str, param: str) -> ApiError:
    return ApiError(message, param, code="context_length_exceeded")
