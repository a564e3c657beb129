"""`phasesplit status`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from phasesplit.core.host.machine import format_bytes
from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import printable, show_table


def status(
    *,
    client: access.StatusClient,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the queue length, the routing policy, each worker's load, and the KV links."""
    with client:
        current = client.status()
    if as_json:
        print(json.dumps(asdict(current), indent=2))
        return
    policy = f"{current.policy} policy"
    if current.ttft_s:
        policy += f" (TTFT SLO {current.ttft_s:.3g} s, ITL SLO {current.token_gap_s:.3g} s)"
    print(printable(f"{current.model}: {current.queued} queued, {policy}"))
    if current.pending_prompt_tokens:
        tokens, wait_s = current.pending_prompt_tokens, current.predicted_wait_s
        print(f"{tokens:,} prompt tokens are pending, or about {wait_s:.1f} s of prefill.")
    if current.split_summary:
        print(printable(current.split_summary))
    for pool in current.pools:
        if pool.min_size < pool.max_size:
            span = f"{pool.min_size} to {pool.max_size}"
            print(printable(f"The {pool.name} pool is autoscaled from {span}, now to {pool.size}."))
    if current.restart_pending:
        print(printable(f"Still to be restarted: {', '.join(current.restart_pending)}."))
    if current.restart_error:
        print(printable(f"The last restart stopped early. {current.restart_error}"))
    rows: list[tuple[str, ...]] = []
    for worker in current.workers:
        role = f"{worker.role} (borrowed)" if worker.borrowed else worker.role
        cells = (worker.name, role, worker.state, worker.address, worker.pid, worker.running)
        blocks = f"{worker.used_blocks}/{worker.total_blocks}"
        hits = f"{worker.cached_tokens / worker.prompt_tokens:.0%}" if worker.prompt_tokens else "-"
        rows.append((*map(str, cells), blocks, hits, str(worker.tensor_parallel or "-")))
    header = ("worker", "role", "state", "address", "pid", "running", "KV blocks", "hits", "TP")
    show_table(header, rows)
    if links := current.kv_links:
        rows = [
            (k.sender, k.receiver, k.transport, f"{format_bytes(k.bytes_per_s)}/s") for k in links
        ]
        show_table(("KV from", "to", "transport", "rate"), rows)
    for worker in current.workers:
        if worker.detail:
            print(printable(f"{worker.name}: {worker.detail}"))
