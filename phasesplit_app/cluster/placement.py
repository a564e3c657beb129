"""Where actors run: on this machine under a private Ray, or on the node pools of a cluster."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from phasesplit.core.errors import StartupError, first_line
from phasesplit_app.cluster.node_shortage import (
    NOT_STARTED,
    LaunchHistory,
    NodeUse,
    Wait,
    describe_shortage,
)
from phasesplit_app.cluster.resources import MARKER_AMOUNT, ActorResources, cluster_resources
from router.scheduling.worker_state import Role

POOL_RESOURCES = {Role.PREFILL: "prefill", Role.DECODE: "decode"}
"""The custom Ray resource that marks a node as part of a pool. Mixed workers run on any node."""
MAX_WORKERS = 1024
_HEAD_RESOURCE = "node:__internal_head__"


class ActorPlacement(Protocol):
    """Decides which resources each actor requests from Ray."""

    router_resources: ActorResources
    max_ranks: int
    """The most that `scale` may ask for. A worker that is not sharded counts as one."""
    occupied: dict[str, tuple[str, ActorResources]]
    """Each running worker's node id and resources, by name. Its supervisor keeps the entry."""

    async def worker_resources(self, role: Role, ranks: int) -> ActorResources:
        """Wait until the role's pool has a node, and return the resources for one more worker."""

    def explain_wait(self, role: Role, resources: ActorResources | None) -> Wait:
        """Explain why Ray has not started a worker yet. This may block."""


class LocalPlacement:
    """One machine. Workers that `scale` adds later get the smallest of the initial shares.

    `resources` is for the workers that are not sharded over GPUs. The others take whole GPUs.
    """

    router_resources = ActorResources("cpu")

    def __init__(self, resources: list[ActorResources], max_ranks: int) -> None:
        self.max_ranks = max_ranks
        self.occupied: dict[str, tuple[str, ActorResources]] = {}
        self._initial = iter(resources)
        self._smallest = resources[0]
        self._on_gpus = bool(resources[0].gpus)

    async def worker_resources(self, role: Role, ranks: int) -> ActorResources:
        if ranks > 1 and self._on_gpus:
            return ActorResources("cuda", gpus=ranks)
        return next(self._initial, self._smallest)

    def explain_wait(self, role: Role, resources: ActorResources | None) -> Wait:
        return Wait(NOT_STARTED)


class ClusterPlacement:
    """A Ray cluster, on which each worker runs on a node of its role's pool."""

    # On the head, so that the router's address survives its restart.
    router_resources = ActorResources("cpu", custom={_HEAD_RESOURCE: MARKER_AMOUNT})
    max_ranks = MAX_WORKERS

    def __init__(self, device: str, session_folder: Path) -> None:
        self.occupied: dict[str, tuple[str, ActorResources]] = {}
        self._launches = LaunchHistory(session_folder / "logs" / "monitor.log")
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

    def explain_wait(self, role: Role, resources: ActorResources | None) -> Wait:
        try:
            return self._explain_wait(POOL_RESOURCES.get(role), resources)
        except Exception as error:  # This is only a diagnostic, so it must not stop the server.
            return Wait(f"{NOT_STARTED}, and does not say why ({first_line(error)})")

    def _explain_wait(self, marker: str | None, resources: ActorResources | None) -> Wait:
        if resources is None or (marker and not self._has_node(marker)):
            missing = f"no node has the resource {marker or 'CPU'!r}"
        else:
            where = f"with the resource {marker!r} " if marker else ""
            missing = describe_shortage(resources, self._node_use(marker), where)
        if not missing:
            return Wait(NOT_STARTED)
        launches = self._describe_launches(marker)
        return launches._replace(reason=f"{missing}; {launches.reason}")

    def _node_use(self, marker: str | None) -> list[NodeUse]:
        import ray
        from ray._private.state import available_resources_per_node  # No public call has this.

        available, occupied = available_resources_per_node(), list(self.occupied.values())
        return [
            NodeUse(
                node["Resources"],
                available.get(node["NodeID"], {}),
                [resources for node_id, resources in occupied if node_id == node["NodeID"]],
            )
            for node in ray.nodes()
            if node["Alive"] and (not marker or node["Resources"].get(marker))
        ]

    def _describe_launches(self, marker: str | None) -> Wait:
        import ray
        from ray.autoscaler.v2.sdk import get_cluster_status

        try:
            status = get_cluster_status(ray.get_runtime_context().gcs_address)
        except Exception:  # What is missing is worth saying without it.
            return Wait("the autoscaler's state is unknown")
        other_pools = set(POOL_RESOURCES.values()) - {marker} if marker else set()
        return self._launches.describe(status, other_pools, time.monotonic())

    def _has_node(self, marker: str) -> bool:
        return any(node.get(marker) for node in _nodes())


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[Path]:
    """Join a cluster for the body of a `with`, and yield the folder of Ray's session."""
    import ray

    try:
        if address != "auto":
            # Check the port first: Ray would retry a dead address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        context: Any = ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise StartupError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}"
        ) from None
    try:
        yield Path(context.address_info["session_dir"])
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
