"""What an operator chooses for a router. Light enough for a command line to import."""

from dataclasses import dataclass, field

from phasesplit.rpc.channels import DEFAULT_PORT
from phasesplit.rpc.credentials import CallerAccess, WorkerAccess
from router.dispatcher import MAX_QUEUED
from router.policy import PolicyName


@dataclass(frozen=True)
class RouterSettings:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    policy: PolicyName = PolicyName.STATIC
    max_queued: int = MAX_QUEUED
    callers: CallerAccess = field(default_factory=CallerAccess)
    workers: WorkerAccess = field(default_factory=WorkerAccess)
