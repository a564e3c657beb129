"""The errors that callers and operators see, and how each API reports them."""

from typing import NamedTuple

OWN_TIMEOUT_PREFIX = "The request "
"""The start of the router's own `Timeout` messages, by which the client tells them from gRPC's."""


class PhasesplitError(Exception):
    """The base of every error that phasesplit raises on purpose."""


class InvalidRequest(PhasesplitError):
    """The request is wrong, and sending it again will not help."""


class Overloaded(PhasesplitError):
    """The server's queue is full, or the API key is at its rate limit. Try again later."""


class Unavailable(PhasesplitError):
    """The server cannot be reached, or has no worker that can serve the request."""


class Timeout(PhasesplitError):
    """The request's deadline passed, or was clearly out of reach."""


class Unauthenticated(PhasesplitError):
    """The key is missing or wrong."""


class StartupError(PhasesplitError):
    """A process cannot start. The message tells the operator what to do."""


class ContextLengthExceeded(InvalidRequest):
    """The prompt, with the reply that it asks for, is too long."""


class NotFound(InvalidRequest):
    """There is no such HTTP route."""


class UnknownModel(NotFound):
    """The request names a model that this server does not serve."""


class WrongMethod(InvalidRequest):
    """The HTTP route does not take this method."""


class TooLarge(InvalidRequest):
    """The HTTP body is over a size limit."""


class RateLimited(Overloaded):
    """The call is over its API key's limit on requests or tokens per minute."""


class CallerTooSlow(Timeout):
    """The caller took too long to send its request, or stopped reading its reply."""


class ErrorCodes(NamedTuple):
    grpc_status: str
    http_status: int
    openai_code: str | None
    outcome: str
    """The `outcome` in the request log and the metrics."""


ERROR_CODES: dict[type[PhasesplitError], ErrorCodes] = {
    InvalidRequest: ErrorCodes("INVALID_ARGUMENT", 400, None, "invalid"),
    ContextLengthExceeded: ErrorCodes(
        "INVALID_ARGUMENT", 400, "context_length_exceeded", "invalid"
    ),
    Unauthenticated: ErrorCodes("UNAUTHENTICATED", 401, "invalid_api_key", "unauthenticated"),
    NotFound: ErrorCodes("INVALID_ARGUMENT", 404, "unknown_url", "invalid"),
    UnknownModel: ErrorCodes("INVALID_ARGUMENT", 404, "model_not_found", "invalid"),
    WrongMethod: ErrorCodes("INVALID_ARGUMENT", 405, "method_not_allowed", "invalid"),
    TooLarge: ErrorCodes("INVALID_ARGUMENT", 413, "request_too_large", "invalid"),
    Overloaded: ErrorCodes("RESOURCE_EXHAUSTED", 429, "rate_limit_exceeded", "overloaded"),
    RateLimited: ErrorCodes("RESOURCE_EXHAUSTED", 429, "rate_limit_exceeded", "rate_limited"),
    Unavailable: ErrorCodes("UNAVAILABLE", 503, "service_unavailable", "unavailable"),
    Timeout: ErrorCodes("DEADLINE_EXCEEDED", 504, None, "overloaded"),
    CallerTooSlow: ErrorCodes("DEADLINE_EXCEEDED", 408, "request_timeout", "cancelled"),
    PhasesplitError: ErrorCodes("INTERNAL", 500, None, "internal"),
}


def codes_of(error: BaseException) -> ErrorCodes:
    """The codes of the error's nearest class in the table. Any other error is an internal one."""
    known = (kind for kind in type(error).__mro__ if kind in ERROR_CODES)
    return ERROR_CODES[next(known, PhasesplitError)]


def first_line(error: BaseException) -> str:
    """The first line of a library's error, short enough to quote in one of our messages."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return line if line.endswith(".") else f"{line}."


def first_exception(error: BaseException) -> BaseException:
    """The first exception in a group, which may be nested."""
    return first_exception(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
