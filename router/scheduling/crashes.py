"""Finds a request that crashes its workers, so that it fails alone."""

from router.scheduling.request import Request

MAX_CRASHES = 5
"""A request fails once this many workers in a row have been lost while computing it."""
SUSPECT_AFTER_CRASHES = 2
"""After this many, the request is suspected of causing them."""
CRASH_RESET_TOKENS = 16
"""A request that generates this many tokens in one attempt did not cause the earlier crashes."""


class CrashSuspects:
    """Suspects run one at a time, so that only the one that causes crashes is failed."""

    def __init__(self) -> None:
        self.latest: Request | None = None
        """The suspect whose attempt began last."""

    def record_attempt(self, request: Request) -> None:
        if _is_suspect(request):
            self.latest = request

    def must_wait(self, request: Request) -> bool:
        other = self.latest
        return bool(other and other.is_running and _is_suspect(other) and _is_suspect(request))


def _is_suspect(request: Request) -> bool:
    """The choices of a prompt are suspected together, so that they do not each crash workers."""
    first = request.first_choice or request
    return max(request.crashes, first.crashes) >= SUSPECT_AFTER_CRASHES
