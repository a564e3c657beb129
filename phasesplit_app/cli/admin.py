"""`phasesplit scale`, `phasesplit restart` and `phasesplit drain`."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import grpc
from typer import Argument, Option

from phasesplit import PhasesplitError
from phasesplit.client.replies import typed_errors
from phasesplit.rpc.credentials import Metadata
from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit.v1.admin_pb2_grpc import AdminStub
from phasesplit.v1.inference_pb2 import StatusRequest, StatusResponse
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from phasesplit_app.cli import access
from phasesplit_app.cli.terminal import say, stage

_CALL_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.5
_ROUTER_RESTART_S = 60
_ROUTER_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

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
        wanted = {field.name: size for field, size in sizes.ListFields()}
        say(f"Scaling to {_summary(wanted)} ...")
        # Workers that had failed before this command will be replaced, so they are not errors.
        failed_before: set[str] | None = None
        for status in _watch(channel, connection.metadata) if wait else ():
            # The autoscaler, or another `scale`, may have changed the sizes since.
            wanted = {pool.name: pool.size for pool in status.pools} or wanted
            states = Counter((worker.pool, worker.state) for worker in status.workers)
            if states == Counter({(pool, "ready"): size for pool, size in wanted.items()}):
                asked = {field.name: size for field, size in request.ListFields()}
                if any(
                    asked.get(pool.name, pool.min_size) != pool.min_size for pool in status.pools
                ):
                    raise PhasesplitError(
                        f"The pools are {_summary(wanted)}. Another `scale` came in between, or "
                        "the router restarted and lost the request."
                    )
                print(_summary(wanted))
                return
            failed = [each for each in status.workers if each.state in ("failed", "refused")]
            if failed_before is None:
                failed_before = {each.name for each in failed}
            for worker in failed:
                if worker.name not in failed_before:
                    line = f"{worker.name}: {worker.detail or worker.state}"
                    raise PhasesplitError(f"{line} The server retries until the next `scale`.")


def restart(
    worker: Annotated[
        str, Argument(help="A worker's name, from `phasesplit status`.", show_default="all")
    ] = "",
    wait: Annotated[bool, Option(help="Wait until the last worker has been replaced.")] = True,
    *,
    connection: access.AdminConnection,
) -> None:
    """Replace the workers of a running server with new ones, one at a time. No request fails."""
    request = DrainRequest(worker=worker.encode(errors="replace").decode(), restart=True)
    with connection.open() as channel, typed_errors(connection.address):
        # An older server would take the request for a plain drain. It reports no pools.
        status = InferenceStub(channel).Status(
            StatusRequest(), _CALL_TIMEOUT_S, connection.metadata
        )
        if not status.pools:
            raise PhasesplitError(
                "This server does not manage its workers, is still starting, or is of an older "
                "release. Only a running `phasesplit serve` can restart them."
            )
        names = AdminStub(channel).Drain(request, _CALL_TIMEOUT_S, connection.metadata).restarting
        say(f"Restarting {', '.join(names) or 'no worker'} ...")
        was_forgotten = False
        for status in _watch(channel, connection.metadata) if wait else ():
            if status.restart_pending or not status.pools:
                continue
            if status.restart_error:
                raise PhasesplitError(f"The restart has stopped. {status.restart_error}")
            # Those that are draining have been made surplus by a resize.
            remaining = [w for w in status.workers if w.name in names and w.state == "ready"]
            if not remaining:
                print(f"Restarted {len(names)} worker{'s' * (len(names) != 1)}.")
                return
            if was_forgotten:
                raise PhasesplitError("The router restarted and lost the request. Run this again.")
            was_forgotten = True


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


def _summary(sizes: dict[str, int]) -> str:
    return ", ".join(f"{size} {pool}" for pool, size in sizes.items() if size)


def _watch(channel: grpc.Channel, metadata: Metadata) -> Iterator[StatusResponse]:
    """Poll the status, through a restart of the router, and print what workers are waiting for."""
    get_status, shown, answered_s = InferenceStub(channel).Status, set(), time.monotonic()
    while True:
        try:
            status = get_status(StatusRequest(), _CALL_TIMEOUT_S, metadata)
        except grpc.RpcError as error:
            if (
                error.code() not in _ROUTER_AWAY
                or time.monotonic() - answered_s > _ROUTER_RESTART_S
            ):
                raise
        else:
            answered_s = time.monotonic()
            yield status
            for worker in status.workers:
                line = f"{worker.name}: {worker.detail or worker.state}"
                if worker.state != "ready" and line not in shown:
                    shown.add(line)
                    say(f"  {line}")
        time.sleep(_POLL_INTERVAL_S)
