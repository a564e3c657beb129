"""Which gRPC status carries which error."""

from grpc import StatusCode

from phasesplit.core import errors

CODE_OF: dict[type[errors.PhasesplitError], StatusCode] = {
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.Timeout: StatusCode.DEADLINE_EXCEEDED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
}
ERROR_OF = {code: error for error, code in CODE_OF.items()}
