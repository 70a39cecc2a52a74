"""Conversion of exceptions to the protocol's error responses."""

from fastapi import Response
from fastapi.responses import JSONResponse

from levsgl import errors
from levsgl.protocol.json_conversion import convert_to_json

_MAX_ECHO_LENGTH = 2000
_RETRY_HEADERS = {"retry-after": "1", "retry-after-ms": "1000"}

# The first match wins, so subclasses come before their bases.
_ERROR_STATUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], int, str]] = [
    (errors.TooManyTokensError, 400, "max_tokens_exceeded"),
    (errors.StateNotFoundError, 404, "not_found_error"),
    ((errors.RequestError, errors.CalibrationError), 400, "api_usage_error"),
    (errors.QuotaError, 409, "quota_exceeded"),
    ((errors.EngineUnavailableError, errors.StoppedError), 503, "engine_unavailable"),
    (errors.LevsglError, 502, "engine_error"),
]


class HttpError(Exception):
    """An error raised by the HTTP layer, with its status code and the protocol's `error_type`."""

    def __init__(self, status: int, error_type: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.status, self.error_type, str(self)), vars(self)


def build_overload_error() -> HttpError:
    return HttpError(529, "overloaded_error", "the server is overloaded; retry after 1 s")


def _shorten(value: object) -> object:
    """Return a caller's key or value as it can be echoed: short, and valid Unicode."""
    return convert_to_json(value[:_MAX_ECHO_LENGTH]) if isinstance(value, str) else value


def build_error_response(error: Exception) -> Response:
    if isinstance(error, errors.LimitError):
        error = errors.SchemaError([{"loc": [], "msg": str(error), "type": "value_error"}])
    if isinstance(error, errors.SchemaError):
        validation_errors = [
            {
                **validation_error,
                "loc": ["body", *map(_shorten, validation_error["loc"])],
                "msg": _shorten(validation_error["msg"]),
            }
            for validation_error in error.problems
        ]
        return JSONResponse({"detail": validation_errors}, 422)
    if not isinstance(error, HttpError):
        matching_errors = (
            HttpError(status, error_type, str(error))
            for error_class, status, error_type in _ERROR_STATUSES
            if isinstance(error, error_class)
        )
        error = next(
            matching_errors, HttpError(500, "internal_error", "the server failed; see its log")
        )
    detail = {"error_type": error.error_type, "message": _shorten(str(error))}
    return JSONResponse(
        {"detail": detail}, error.status, _RETRY_HEADERS if error.status in (503, 529) else None
    )
