"""`phasesplit status`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import printable, show_table


def status(
    *,
    client: access.Observer,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the queue and every worker's load."""
    with client:
        current = client.status()
    if as_json:
        print(json.dumps(asdict(current), indent=2))
        return
    print(printable(f"{current.model}: {current.queued} queued"))
    rows = []
    for worker in current.workers:
        cells = (worker.name, worker.role, worker.state, worker.address, worker.pid, worker.running)
        blocks = f"{worker.used_blocks}/{worker.total_blocks}"
        rows.append((*map(str, cells), blocks))
    show_table(("worker", "role", "state", "address", "pid", "running", "KV blocks"), rows)
    for worker in current.workers:
        if worker.detail:
            print(printable(f"{worker.name}: {worker.detail}"))
