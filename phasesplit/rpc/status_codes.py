"""Converts our errors to gRPC statuses and back, by the table in `core/errors.py`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from grpc import StatusCode, aio

from phasesplit.core.errors import ERROR_CODES, PhasesplitError, Unavailable, codes_of

# Where errors share a status, the first in the table is the one that the client raises.
ERROR_OF = {StatusCode[codes.grpc_status]: kind for kind, codes in reversed(ERROR_CODES.items())}
ERROR_OF[StatusCode.CANCELLED] = Unavailable  # The call arrived as the server was stopping.
FINAL_KEY = "phasesplit-final"
"""Trailing metadata that marks an error as the router's own decision.

The client resumes a stream after a broken connection, but not after such an error.
"""


@asynccontextmanager
async def errors_as_status(context: aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except PhasesplitError as error:
        await context.abort(StatusCode[codes_of(error).grpc_status], str(error))
