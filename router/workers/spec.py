"""A worker's entry in the router's list, whether or not it is connected."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from router.scheduling.worker_state import Role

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
    makes_room: bool = False
    """It leaves before its replacement starts, so the other pool may have to stand in for it."""
    drained: bool = False
    """An earlier router drained it."""


def missing_phase(sizes: Mapping[Role, int]) -> Role | None:
    """The phase that pools of these sizes have no worker for, if any."""
    phases = () if sizes.get(Role.MIXED) else (Role.PREFILL, Role.DECODE)
    return next((phase for phase in phases if not sizes.get(phase)), None)


def can_serve(pools: Collection[Role], may_borrow: bool) -> bool:
    """Whether workers of these pools can run both phases between them."""
    return missing_phase(Counter(pools)) is None or (may_borrow and bool(pools))
