"""Where actors go: on this machine under a private Ray, or on the pools of a cluster."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any, Protocol

from phasesplit.core.errors import StartupError, first_line
from phasesplit_app.cluster.seats import LABEL_AMOUNT, Resources, Seat, cluster_seat
from router.scheduling.cluster_state import Role

POOL_RESOURCES = {Role.PREFILL: "prefill", Role.DECODE: "decode"}
"""What a node advertises to join a pool. Mixed workers go on any node."""
MAX_WORKERS = 1024
_HEAD_RESOURCE = "node:__internal_head__"


class Site(Protocol):
    router_seat: Seat
    max_workers: int

    async def seat(self, role: Role) -> Seat:
        """Wait until the pool has a node, and return a seat for one more worker."""

    def shortage(self, role: Role, seat: Seat | None) -> str:
        """Say why a worker has no place yet."""


class ThisMachine:
    router_seat = Seat("cpu")

    def __init__(self, seats: list[Seat], max_workers: int) -> None:
        self.max_workers = max_workers
        self._first_seats = iter(seats)
        self._smallest_seat = seats[0]

    async def seat(self, role: Role) -> Seat:
        return next(self._first_seats, self._smallest_seat)

    def shortage(self, role: Role, seat: Seat | None) -> str:
        return "Ray has not started its process yet"


class Cluster:
    # On the head, so that the router's address survives its restart.
    router_seat = Seat("cpu", labels={_HEAD_RESOURCE: LABEL_AMOUNT})
    max_workers = MAX_WORKERS

    def __init__(self, device: str) -> None:
        self._device = device

    async def seat(self, role: Role) -> Seat:
        import ray

        label = POOL_RESOURCES.get(role)
        if not self._has_node(label or "CPU"):
            # Only a node can tell whether the pool has GPUs. This asks the autoscaler for one.
            needs: Any = {"num_cpus": 0, "resources": {label: LABEL_AMOUNT}} if label else {}
            demand: Any = ray.remote(_nothing).options(**{"num_cpus": 1} | needs).remote()
            try:
                await demand
            finally:
                ray.cancel(demand)
        return cluster_seat(label, _nodes(), self._device)

    def shortage(self, role: Role, seat: Seat | None) -> str:
        label = POOL_RESOURCES.get(role)
        if seat is None or (label and not self._has_node(label)):
            missing = f"no node has the resource {label or 'CPU'!r}"
        else:
            where = f"with the resource {label!r} " if label else ""
            missing = f"no node {where}has {'1 GPU and ' if seat.gpus else ''}1 CPU free"
        return f"{missing}; {_autoscaler_news()}"

    def _has_node(self, label: str) -> bool:
        return any(node.get(label) for node in _nodes())


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    import ray

    try:
        if address != "auto":
            # Ray itself would try for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise StartupError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def cluster_address(flag: str | None) -> str | None:
    """A job's environment names its cluster. A URL there is only for submitting jobs from afar."""
    if flag and "://" in flag:
        raise StartupError(
            f"--ray-address takes auto or HOST:PORT. For {flag}, use `ray job submit`."
        )
    inherited = os.environ.get("RAY_ADDRESS", "")
    address = flag or ("" if "://" in inherited else inherited)
    return None if address in ("", "local") else address


def job_stop_wait_s() -> int | None:
    """How long `ray job stop` waits before it kills this process. None outside a job."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return None
    return int(os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", 3))


def _nothing() -> None:
    pass


def _nodes() -> list[Resources]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _autoscaler_news() -> str:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
    except Exception:  # Of several kinds. A lost diagnosis must not stop a server.
        return "the autoscaler's state is unknown"
    return describe_autoscaler(status)


def describe_autoscaler(status: Any) -> str:
    coming = {each.ray_node_type_name for each in (*status.pending_launches, *status.pending_nodes)}
    if coming:
        return f"waiting for the autoscaler, which is adding {', '.join(sorted(coming))}"
    if status.failed_launches:
        failure = status.failed_launches[-1]
        return f"the autoscaler could not add {failure.ray_node_type_name}: {failure.details}"
    return "no autoscaler is adding one"
