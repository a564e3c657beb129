"""Shows a run's progress: a bar on a terminal, otherwise a log line every 15 seconds."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from phasesplit_app.loadtest.metrics import percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.reporting.summary import format_seconds

_RECENT_REQUESTS = 200


@contextmanager
def progress_display(title: str, run: Run, requests: int) -> Iterator[None]:
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
    # auto_refresh would start a thread, which would take the GIL from the timed streams.
    hidden = not console.is_terminal
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=hidden)
    task, began_s = bar.add_task(title, total=requests), time.monotonic()
    open_records: list[RequestRecord] = []
    seen = failed = 0

    def describe() -> str:
        nonlocal open_records, seen, failed
        records, seen = open_records + run.records[seen:], len(run.records)
        failed += sum(record.failure is not None for record in records)
        open_records = [record for record in records if record.ended_s is None]
        if run.warm_up_requests and not seen:
            return f"{title}: warming up, {run.warm_up_requests} conversations started"
        recent = run.records[-_RECENT_REQUESTS:]
        ttft_s = percentiles(record.ttft_s for record in recent if record.first_token_s).p90
        return (
            f"{title}: {seen - len(open_records)}/{requests} done, {len(open_records)} open, "
            f"{failed} failed, TTFT p90 {format_seconds(ttft_s)}, "
            f"{time.monotonic() - began_s:.0f} s"
        )

    async def refresh() -> None:
        while True:
            await asyncio.sleep(0.5 if console.is_terminal else 15)
            text = describe()
            bar.update(task, description=text, completed=seen - len(open_records), refresh=True)
            if not console.is_terminal:
                console.print(text, soft_wrap=True)

    refreshing = asyncio.create_task(refresh())
    try:
        with bar:
            yield
    finally:
        refreshing.cancel()
        console.print(describe(), soft_wrap=True)
