"""`phasesplit scale` and `phasesplit drain`."""

import time
from collections import Counter
from typing import Annotated

from typer import Argument, Option

from phasesplit import PhasesplitError
from phasesplit.client.replies import typed_errors
from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit.v1.admin_pb2_grpc import AdminStub
from phasesplit.v1.inference_pb2 import StatusRequest
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import say, stage

_CALL_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.5

Size = Annotated[
    int | None, Option(min=0, max=2**31, help="The pool's new size.", show_default="unchanged")
]


def scale(
    prefill: Size = None,
    decode: Size = None,
    mixed: Size = None,
    wait: Annotated[bool, Option(help="Wait until the pools reach their new sizes.")] = True,
    *,
    connection: access.AdminConnection,
) -> None:
    """Resize the pools of a running server. Drained and failed workers are replaced."""
    with connection.open() as channel, typed_errors(connection.address):
        request = PoolSizes(prefill=prefill, decode=decode, mixed=mixed)
        sizes = AdminStub(channel).Scale(request, _CALL_TIMEOUT_S, connection.metadata)
        wanted = Counter({(field.name, "ready"): size for field, size in sizes.ListFields()})
        summary = ", ".join(f"{size} {role}" for (role, _), size in wanted.items() if size)
        say(f"Scaling to {summary} ...")
        shown: set[str] = set()
        # Workers that had failed before this command will be replaced, so they are not errors.
        failed_before: set[str] | None = None
        get_status = InferenceStub(channel).Status
        while wait:
            status = get_status(StatusRequest(), _CALL_TIMEOUT_S, connection.metadata)
            if Counter((worker.pool, worker.state) for worker in status.workers) == wanted:
                print(summary)
                return
            failed = {each.name for each in status.workers if each.state in ("failed", "refused")}
            failed_before = failed if failed_before is None else failed_before
            for worker in status.workers:
                line = f"{worker.name}: {worker.detail or worker.state}"
                if worker.name in failed - failed_before:
                    raise PhasesplitError(f"{line} The server retries until the next `scale`.")
                if worker.state != "ready" and line not in shown:
                    shown.add(line)
                    say(f"  {line}")
            time.sleep(_POLL_INTERVAL_S)


def drain(
    worker: Annotated[str, Argument(help="A worker's name, from `phasesplit status`.")],
    grace: Annotated[
        float | None,
        Option(help="Seconds until its requests move to other workers.", show_default="30"),
    ] = None,
    undo: Annotated[bool, Option("--undo", help="Send requests to the worker again.")] = False,
    *,
    connection: access.AdminConnection,
) -> None:
    """Stop sending requests to a worker, and wait until it is idle. No request fails."""
    request = DrainRequest(
        worker=worker.encode(errors="replace").decode(), grace_s=grace, undo=undo
    )
    with stage(f"{'Restoring' if undo else 'Draining'} {worker}"):
        with connection.open() as channel, typed_errors(connection.address):
            AdminStub(channel).Drain(request, metadata=connection.metadata)
