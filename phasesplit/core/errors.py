"""The errors that callers and operators see."""

EARLY_REFUSAL = "The request was refused"
"""How the router's own `Timeout` begins. gRPC words the others for no one to read."""


class PhasesplitError(Exception):
    """The base of every error that phasesplit raises on purpose."""


class InvalidRequest(PhasesplitError):
    """The request is wrong, and sending it again will not help."""


class Overloaded(PhasesplitError):
    """The server's queue is full. Try again later."""


class Unavailable(PhasesplitError):
    """The server cannot be reached, or has no worker that can serve the request."""


class Timeout(PhasesplitError):
    """The request's deadline passed, or was clearly out of reach."""


class Unauthenticated(PhasesplitError):
    """The key is missing or wrong."""


class StartupError(PhasesplitError):
    """A process cannot start. The message tells the operator what to do."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return line if line.endswith(".") else f"{line}."
