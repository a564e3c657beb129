"""Runs the blocking part of a transfer on a thread, and stops it when its task is cancelled."""

import _thread
import asyncio
import contextlib
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def run_in_thread(work: Callable[[], Result], abort: Callable[[], None]) -> Result:
    """`abort` must make `work` end soon.

    Even if this is cancelled, it returns only once `work` has ended, because the KV blocks that
    the thread is copying are freed then.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            # Its traceback would keep the KV frames' memory until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            outcome.set_exception(error)

    # `Thread.start` waits until the thread runs, so a burst would block the loop on a busy host.
    _thread.start_new_thread(run, ())
    running = asyncio.wrap_future(outcome)
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        abort()
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        running.exception()  # The abort caused it, so it must not be logged as unhandled.
        raise
    return running.result()
