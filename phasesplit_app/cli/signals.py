"""Ctrl-C and a closed terminal stop a server at once. SIGTERM lets it finish its requests first."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable

from phasesplit_app.cli.terminal import say

INTERRUPTED = 130
"""The exit status of a job that a signal cut short."""


def _stop_signals() -> list[signal.Signals]:
    # nohup ignores SIGHUP on purpose.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def interrupt_on_stop_signals() -> None:
    for number in _stop_signals():
        signal.signal(number, signal.default_int_handler)


class SignalHandler:
    def __init__(self) -> None:
        self.finish_requests: Callable[[], Awaitable[None]] | None = None
        """Set by a server once it has requests worth finishing."""

    def run(self, server: Callable[[], Awaitable[None]]) -> None:
        """Run a server until a signal cancels it. Further signals cannot cut its clean-up short."""
        numbers = _stop_signals()

        async def serve() -> None:
            self._server = asyncio.ensure_future(server())
            for number in numbers:
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            with contextlib.suppress(asyncio.CancelledError):
                await self._server

        try:
            asyncio.run(serve())
        finally:
            for number in numbers:
                signal.signal(number, signal.SIG_IGN)

    def _on_signal(self, number: int) -> None:
        finish, self.finish_requests = self.finish_requests, None
        if finish and number == signal.SIGTERM:
            say("Finishing the requests under way. Another signal stops at once.")
            self._finishing = asyncio.ensure_future(finish())
            self._finishing.add_done_callback(self._cancel)
        else:
            self._cancel()

    def _cancel(self, *_: object) -> None:
        if not self._server.cancelling():
            self._server.cancel()
