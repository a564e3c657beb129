"""Signal handling for servers.

SIGINT (Ctrl-C) and SIGHUP stop a server at once. SIGTERM lets running requests finish first.
"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable

from phasesplit_app.cli.terminal import say

INTERRUPTED = 130
"""The exit status of a job that was interrupted by a signal."""


def _stop_signals() -> list[signal.Signals]:
    # Under nohup, SIGHUP is ignored, and must stay so.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def interrupt_on_stop_signals() -> None:
    """Make every stop signal raise KeyboardInterrupt. Used until the event loop is running."""
    for number in _stop_signals():
        signal.signal(number, signal.default_int_handler)


class SignalHandler:
    """Runs a server's coroutine, and cancels it when a stop signal arrives."""

    def __init__(self) -> None:
        self.finish_requests: Callable[[], Awaitable[None]] | None = None
        """Awaited on SIGTERM, before cancelling. The server sets it once it is ready."""

    def run(self, server: Callable[[], Awaitable[None]]) -> None:
        """Run a server until it ends or is cancelled. Later signals cannot interrupt clean-up."""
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
            say("Waiting for running requests to finish. Send another signal to stop now.")
            self._finishing = asyncio.ensure_future(finish())
            self._finishing.add_done_callback(self._cancel)
        else:
            self._cancel()

    def _cancel(self, *_: object) -> None:
        if not self._server.cancelling():
            self._server.cancel()
