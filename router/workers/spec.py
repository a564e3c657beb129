"""A worker as the router lists it, whether or not it is connected."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from router.scheduling.cluster_state import Role

State = Literal["starting", "failed", "connecting", "refused", "ready", "draining", "drained"]


@dataclass(frozen=True)
class WorkerSpec:
    """What whoever runs the workers tells the router about one."""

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
    phases = () if sizes.get(Role.MIXED) else (Role.PREFILL, Role.DECODE)
    return next((phase for phase in phases if not sizes.get(phase)), None)
