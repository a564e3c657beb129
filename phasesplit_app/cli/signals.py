"""Makes SIGTERM and a closed terminal stop a server as cleanly as Ctrl-C does."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _wanted_signals() -> list[signal.Signals]:
    # nohup ignores SIGHUP on purpose.
    keep_ignoring = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [each for each in STOP_SIGNALS if not (each == signal.SIGHUP and keep_ignoring)]


def interrupt_on_stop_signals() -> None:
    for number in _wanted_signals():
        signal.signal(number, signal.default_int_handler)


def run_until_stopped(server: Coroutine[Any, Any, None]) -> None:
    """Run a server, and cancel it on a signal. Further signals cannot cut the clean-up short."""
    numbers = _wanted_signals()

    async def run() -> None:
        task = asyncio.create_task(server)

        def stop() -> None:
            if not task.cancelling():
                task.cancel()

        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run())
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
