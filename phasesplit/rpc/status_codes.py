"""Which gRPC status carries which error."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from grpc import StatusCode, aio

from phasesplit.core import errors

CODE_OF: dict[type[errors.PhasesplitError], StatusCode] = {
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.Timeout: StatusCode.DEADLINE_EXCEEDED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
}
ERROR_OF = {code: error for error, code in CODE_OF.items()}
ERROR_OF[StatusCode.CANCELLED] = errors.Unavailable  # A call that raced the server's stop.
FINAL_KEY = "phasesplit-final"
"""Trailing metadata on a router's own verdict, which a broken connection never has."""


@asynccontextmanager
async def errors_as_status(context: aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except errors.PhasesplitError as error:
        await context.abort(CODE_OF[type(error)], str(error))
