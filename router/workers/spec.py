"""A worker's entry in the router's list, whether or not it is connected."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from router.scheduling.cluster_state import Role

State = Literal["starting", "failed", "connecting", "refused", "ready", "draining", "drained"]


@dataclass(frozen=True)
class WorkerSpec:
    """What the launcher (Ray, or the command line) tells the router about a worker."""

    name: str
    role: Role
    address: str
    """Empty until it has started."""
    detail: str = ""
    """What it is waiting for, or why it failed."""
    failed: bool = False
    leaving: bool = False
    """Drain it as soon as the others can serve without it."""
    drained: bool = False
    """An earlier router drained it."""


def missing_phase(sizes: Mapping[Role, int]) -> Role | None:
    """The phase that pools of these sizes have no worker for, if any."""
    phases = () if sizes.get(Role.MIXED) else (Role.PREFILL, Role.DECODE)
    return next((phase for phase in phases if not sizes.get(phase)), None)
