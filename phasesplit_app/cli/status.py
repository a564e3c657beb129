"""`phasesplit status`."""

import json
from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Option

from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import printable


def status(
    *,
    client: access.Caller,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the queue and every worker's load."""
    with client:
        current = client.status()
    if as_json:
        print(json.dumps(asdict(current), indent=2))
        return
    table = Table("worker", "role", "state", "address", "pid", "running", "KV blocks", box=None)
    for worker in current.workers:
        cells = (worker.name, worker.role, worker.state, worker.address, worker.pid, worker.running)
        blocks = f"{worker.used_blocks}/{worker.total_blocks}"
        table.add_row(*(printable(str(cell)) for cell in cells), blocks)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{printable(current.model)}: {current.queued} queued", table)
    for worker in current.workers:
        if worker.detail:
            console.print(printable(f"{worker.name}: {worker.detail}"))
