"""Errors in OpenAI's form."""

from typing import Any

from phasesplit.core import errors


class NotFound(errors.InvalidRequest):
    pass


class UnknownModel(NotFound):
    pass


class TooLarge(errors.InvalidRequest):
    pass


class WrongMethod(errors.InvalidRequest):
    pass


_FORMS: dict[type[Exception], tuple[int, str, str | None]] = {
    errors.InvalidRequest: (400, "invalid_request_error", None),
    errors.Unauthenticated: (401, "invalid_request_error", "invalid_api_key"),
    NotFound: (404, "invalid_request_error", "unknown_url"),
    UnknownModel: (404, "invalid_request_error", "model_not_found"),
    WrongMethod: (405, "invalid_request_error", "method_not_allowed"),
    TooLarge: (413, "invalid_request_error", "request_too_large"),
    errors.Overloaded: (429, "rate_limit_error", "rate_limit_exceeded"),
    errors.Unavailable: (503, "server_error", "service_unavailable"),
}


def status_and_body(error: errors.PhasesplitError) -> tuple[int, dict[str, Any]]:
    status, kind, code = _FORMS.get(type(error), (500, "server_error", None))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
