"""Runs a blocking call that may hang, such as a disk read or a DNS look-up."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def start_on_daemon_thread(call: Callable[[], Result]) -> asyncio.Future[Result]:
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # Python waits for an executor's threads at exit, even for hung ones.
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
