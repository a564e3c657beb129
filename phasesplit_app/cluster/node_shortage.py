"""Explains why Ray has not started a worker: what the nodes lack, and what its autoscaler does."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from phasesplit_app.cluster.resources import ActorResources, Resources

NOT_STARTED = "Ray has not started its process yet"
_FAILURE_MEMORY_S = 120.0
"""Ray reports a failed launch only for a moment, and then tries again."""
_LOG_TAIL_BYTES = 256 << 10


class Wait(NamedTuple):
    reason: str
    no_node_expected: bool = False
    """As far as can be seen, no node has room and none is coming."""


class NodeUse(NamedTuple):
    total: Resources
    available: Resources
    own: Sequence[ActorResources]
    """What this server's running workers hold on the node."""


def describe_shortage(needs: ActorResources, nodes: Sequence[NodeUse], where: str) -> str:
    """What is missing for a worker on the nodes of its pool, or "" if nothing is.

    Ray takes a worker's resources before it starts the process, which is slow on a busy machine.
    So a node that shows nothing free may be holding them for this very worker.
    """

    def fits(has: Resources, taken: Sequence[ActorResources] = ()) -> bool:
        cpus, gpus = sum(each.cpus for each in taken), sum(each.gpus for each in taken)
        return has.get("CPU", 0) - cpus >= needs.cpus and has.get("GPU", 0) - gpus >= needs.gpus

    if any(fits(node.available) for node in nodes):
        return ""
    if any(fits(node.total, node.own) for node in nodes):
        return f"{NOT_STARTED}, or something else holds the {needs.describe()} that it needs"
    return f"no node {where}has {needs.describe()} free"


class LaunchHistory:
    """What Ray's autoscaler is launching, and what it has recently failed to."""

    def __init__(self, log: Path) -> None:
        """`log` is the autoscaler's, which is on the head node."""
        self._log = log
        self._failures: Mapping[str, tuple[float, str]] = {}
        """By node type: when a launch last failed, and why."""

    def describe(self, status: Any, other_pools: Collection[str], now_s: float) -> Wait:
        """`status` is Ray's `ClusterStatus`. Node types named after other pools are left out."""
        booting = {each.ray_node_type_name for each in status.pending_nodes}
        coming = booting | {each.ray_node_type_name for each in status.pending_launches}
        failures = {
            node_type: failure
            for node_type, failure in self._failures.items()
            if now_s - failure[0] < _FAILURE_MEMORY_S and node_type not in booting
        }
        for each in status.failed_launches:
            failures[each.ray_node_type_name] = now_s, self._cause(each)
        self._failures = failures

        def own(node_types: Collection[str]) -> list[str]:
            return sorted(t for t in node_types if not any(pool in t for pool in other_pools))

        if failed := own(failures):
            causes = "; ".join(f"{node_type}: {failures[node_type][1]}" for node_type in failed)
            return Wait(f"the autoscaler could not add {causes}", not own(booting))
        if adding := own(coming):
            return Wait(f"waiting for the autoscaler, which is adding {', '.join(adding)}")
        return Wait("no autoscaler is adding one", no_node_expected=True)

    def _cause(self, failure: Any) -> str:
        """Ray leaves the cloud's error, such as a quota, out of its status. Its log has it."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
                tail = log.read().decode(errors="replace")
        except OSError:
            tail = ""
        node_type = re.escape(failure.ray_node_type_name)
        if causes := re.findall(rf"Failed to launch \d+ nodes of type {node_type}: (.+)", tail):
            return str(causes[-1])
        details = re.sub(r"^launch failed with .* request id \S+:", "", failure.details or "")
        return details.strip() or f"the cause is in {self._log.name} on the head node"
