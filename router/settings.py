"""A router's settings. This module imports nothing heavy, so that the CLI starts quickly."""

from dataclasses import dataclass, field
from typing import NamedTuple

from phasesplit.rpc.channels import DEFAULT_PORT, check_port_free, join_address
from phasesplit.rpc.credentials import CallerAccess, WorkerAccess
from router.scheduling.cluster_state import Slo
from router.scheduling.fair_queue import MAX_QUEUED
from router.scheduling.policies import PolicyName

MAX_CHAT_TEMPLATE_BYTES = 128 << 10
"""It must fit in one message to the sandbox. Published templates are under 20 KiB."""
MAX_FRONTENDS = 64


class Ports(NamedTuple):
    grpc: int = DEFAULT_PORT
    http: int = 8000

    def on(self, host: str) -> dict[str, str]:
        return {name: join_address(host, port) for name, port in self._asdict().items()}

    def check_free(self, host: str) -> None:
        check_port_free(host, self.grpc)
        check_port_free(host, self.http, "--http-port")


@dataclass(frozen=True)
class RouterSettings:
    host: str = "127.0.0.1"
    ports: Ports = field(default_factory=Ports)
    policy: PolicyName = PolicyName.ADAPTIVE
    max_queued: int = MAX_QUEUED
    model_names: tuple[str, ...] = ()
    """The names that the APIs serve the model under. By default, the name that it was loaded by."""
    log_requests: bool = True
    slo: Slo = field(default_factory=Slo)
    prefix_cache: bool = True
    chat_template: str = ""
    """The source of a template to use instead of the model's."""
    frontends: int = 0
    """The number of front-end processes. With 0, the router is one process."""
    preload_sandbox: bool = True
    """Start the sandbox with the router. Otherwise the first call that needs it waits for that."""
    callers: CallerAccess = field(default_factory=CallerAccess)
    workers: WorkerAccess = field(default_factory=WorkerAccess)
