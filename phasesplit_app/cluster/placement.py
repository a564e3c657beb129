"""Where actors run: on this machine under a private Ray, or on the node pools of a cluster."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any, Protocol

from phasesplit.core.errors import StartupError, first_line
from phasesplit_app.cluster.resources import MARKER_AMOUNT, ActorResources, cluster_resources
from router.scheduling.cluster_state import Role

POOL_RESOURCES = {Role.PREFILL: "prefill", Role.DECODE: "decode"}
"""The custom Ray resource that marks a node as part of a pool. Mixed workers run on any node."""
MAX_WORKERS = 1024
_HEAD_RESOURCE = "node:__internal_head__"


class ActorPlacement(Protocol):
    """Decides which resources each actor requests from Ray."""

    router_resources: ActorResources
    max_ranks: int
    """The most that `scale` may ask for. A worker that is not sharded counts as one."""

    async def worker_resources(self, role: Role, ranks: int) -> ActorResources:
        """Wait until the role's pool has a node, and return the resources for one more worker."""

    def pending_reason(self, role: Role, resources: ActorResources | None) -> str:
        """Explain why Ray has not scheduled a worker yet."""


class LocalPlacement:
    """One machine. Workers that `scale` adds later get the smallest of the initial shares.

    `resources` is for the workers that are not sharded over GPUs. The others take whole GPUs.
    """

    router_resources = ActorResources("cpu")

    def __init__(self, resources: list[ActorResources], max_ranks: int) -> None:
        self.max_ranks = max_ranks
        self._initial = iter(resources)
        self._smallest = resources[0]
        self._on_gpus = bool(resources[0].gpus)

    async def worker_resources(self, role: Role, ranks: int) -> ActorResources:
        if ranks > 1 and self._on_gpus:
            return ActorResources("cuda", gpus=ranks)
        return next(self._initial, self._smallest)

    def pending_reason(self, role: Role, resources: ActorResources | None) -> str:
        return "Ray has not started its process yet"


class ClusterPlacement:
    """A Ray cluster, on which each worker runs on a node of its role's pool."""

    # On the head, so that the router's address survives its restart.
    router_resources = ActorResources("cpu", custom={_HEAD_RESOURCE: MARKER_AMOUNT})
    max_ranks = MAX_WORKERS

    def __init__(self, device: str) -> None:
        self._device = device

    async def worker_resources(self, role: Role, ranks: int) -> ActorResources:
        import ray

        marker = POOL_RESOURCES.get(role)
        if not self._has_node(marker or "CPU"):
            # Whether the pool has GPUs is unknown until it has a node. A no-op task that needs the
            # pool's resource makes the autoscaler add one.
            needs: Any = {"num_cpus": 0, "resources": {marker: MARKER_AMOUNT}} if marker else {}
            demand: Any = ray.remote(_no_op).options(**{"num_cpus": 1} | needs).remote()
            try:
                await demand
            finally:
                ray.cancel(demand)
        return cluster_resources(marker, _nodes(), self._device, ranks)

    def pending_reason(self, role: Role, resources: ActorResources | None) -> str:
        marker = POOL_RESOURCES.get(role)
        if resources is None or (marker and not self._has_node(marker)):
            missing = f"no node has the resource {marker or 'CPU'!r}"
        else:
            where = f"with the resource {marker!r} " if marker else ""
            missing = f"no node {where}has {resources.describe()} free"
        return f"{missing}; {_autoscaler_status()}"

    def _has_node(self, marker: str) -> bool:
        return any(node.get(marker) for node in _nodes())


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    import ray

    try:
        if address != "auto":
            # Check the port first: Ray would retry a dead address for many minutes.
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
    """Return the cluster to join, from --ray-address or RAY_ADDRESS, or None to run locally.

    Ray sets RAY_ADDRESS inside a job. If it holds a URL, it is meant for `ray job submit`, and is
    ignored.
    """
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


def _no_op() -> None:
    pass


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _autoscaler_status() -> str:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
    except Exception:  # This is only a diagnostic, so no failure here may stop the server.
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
