"""`phasesplit batch`: starts a server, answers a file of requests, and stops."""

import asyncio
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Exit, Option

from phasesplit_app.cli import options
from phasesplit_app.cli.servers.ray_server import Addresses, RayServerFlags
from phasesplit_app.cli.signals import INTERRUPTED, SignalHandler
from phasesplit_app.cli.terminal import say
from phasesplit_app.cluster.placement import job_stop_wait_s
from phasesplit_app.files.outputs import check_outputs

if TYPE_CHECKING:
    from phasesplit_app.batch.results import Results
    from phasesplit_app.cluster.deployment import Deployment

_CONCURRENCY_PER_WORKER = 128
_LOG_INTERVAL_S = 15


def batch(
    *,
    server: RayServerFlags,
    input: Annotated[Path, Option(help="Requests, in OpenAI's batch JSONL.", show_default=False)],
    output: Annotated[Path, Option(help="The replies. A rerun resumes here.", show_default=False)],
    routing: options.BatchRouting,
) -> None:
    """Answer a file of requests with MODEL, on this machine or as a Ray job."""
    from phasesplit_app.batch.entries import count_entries, read_entries
    from phasesplit_app.batch.results import Results
    from phasesplit_app.batch.sender import Sender

    # The server is the job's own, so its key has no rate limits there.
    server = replace(server, callers=replace(server.callers, key_settings={}))
    check_outputs([output], [input])
    total = count_entries(input, routing.model_names or (server.model,))
    if job_stop_wait_s() is not None and not output.is_absolute():
        say(f"Ray may delete {output.resolve()} with the job. Give an absolute --output.", "yellow")

    async def on_ready(deployment: "Deployment", addresses: Addresses, _: SignalHandler) -> None:
        concurrency = min(routing.max_queued, _CONCURRENCY_PER_WORKER * sum(server.sizes.values()))
        sender = Sender(addresses["http"], server.callers, concurrency)
        say(f"The live page is at {sender.url}/")
        progress = _show_progress(results, total)
        jobs = (sender.send(entries, results), deployment.supervise(), progress)
        await next(asyncio.as_completed(jobs))  # The last two end only by raising.

    with Results(output) as results:
        entries = results.skip_done(read_entries(input, os.path.normpath(server.model)))
        if results.done < total:
            if results.done:
                say(f"Resuming after {results.done:,} of {total:,} lines.")
            server.run(routing, on_ready)
    say(f"{_describe(results, total)}, in {output}.")
    if results.first_error:
        say(f"The first error: {results.first_error}", "yellow")
    if results.done < total:
        say("Run the same command again to resume.")
        raise Exit(INTERRUPTED)


def _describe(results: "Results", total: int) -> str:
    return f"{results.done:,} of {total:,} lines done, {results.failed:,} with an error"


async def _show_progress(results: "Results", total: int) -> None:
    """Show a progress bar on a terminal. Otherwise, print a line every `_LOG_INTERVAL_S`."""
    console, logged_at_s = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=results.done)
        while True:
            await asyncio.sleep(0.25)
            bar.update(task, completed=results.done, description=f"{results.failed:,} errors")
            if not console.is_terminal and time.monotonic() - logged_at_s >= _LOG_INTERVAL_S:
                logged_at_s = time.monotonic()
                say(_describe(results, total))
