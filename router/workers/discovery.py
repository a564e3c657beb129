"""Finds workers by DNS: every address of a name is a worker, as in a headless service."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from phasesplit.core.host.daemon_threads import start_on_daemon_thread
from phasesplit.rpc.channels import join_address
from router.scheduling.worker_state import Role
from router.workers.spec import WorkerSpec

if TYPE_CHECKING:
    from router.workers.registry import WorkerRegistry

DNS_PREFIX = "dns+"
"""Marks a name on the command line, as in Thanos. gRPC already gives `dns:` another meaning."""
LOOK_UP_EVERY_S = 2.0
_UPDATE_EVERY_S = 0.25

_log = logging.getLogger(__name__)


class DnsPool(NamedTuple):
    """The workers of one role that are found under one name."""

    role: Role
    host: str
    port: int

    def __str__(self) -> str:
        return f"{DNS_PREFIX}{self.host}:{self.port}"


@dataclass(frozen=True)
class WorkerSources:
    """Where a router without Ray gets its workers."""

    fixed: Sequence[WorkerSpec] = ()
    dns_pools: Sequence[DnsPool] = ()


@dataclass(frozen=True)
class DiscoveryState:
    """What a restarted scheduler takes over from the previous one. It can be written as JSON."""

    addresses: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The last answer for each `str(DnsPool)`."""
    drained: Collection[str] = ()
    """The names of the workers that an operator has drained."""


class WorkerDiscovery:
    """Keeps the registry's list equal to the fixed workers plus those that DNS lists."""

    def __init__(
        self, registry: "WorkerRegistry", sources: WorkerSources, earlier: DiscoveryState
    ) -> None:
        self._registry = registry
        self._sources = sources
        self._addresses = dict(earlier.addresses)
        self._drained_earlier = earlier.drained
        self._failing: set[DnsPool] = set()

    @property
    def state(self) -> DiscoveryState:
        drained = [
            name
            for name, each in self._registry.connections.items()
            if each.empty_at_s is not None and not each.is_leaving
        ]
        return DiscoveryState(dict(self._addresses), drained)

    async def run(self) -> None:
        """Follow the names until cancelled. Call `update` once before this."""
        async with asyncio.TaskGroup() as group:
            for pool in self._sources.dns_pools:  # A slow look-up holds up no other name.
                group.create_task(self._follow(pool))
            while self._sources.dns_pools:
                await asyncio.sleep(_UPDATE_EVERY_S)
                await self.update()
        await asyncio.Future()

    async def update(self) -> None:
        """Give the registry the current list."""
        specs = {spec.address: spec for spec in self._sources.fixed}
        # An address in a stale answer may since have gone to a worker of another pool.
        for pool in sorted(self._sources.dns_pools, key=self._failing.__contains__):
            for address in self._addresses.get(str(pool), ()):
                specs.setdefault(address, WorkerSpec(f"{pool.role}-{address}", pool.role, address))
        # An unlisted worker that still answers is kept until it has been drained. The registry
        # never drains a phase's last worker, so a wrong answer from DNS cannot stop the service.
        for each in self._registry.connections.values():
            if each.state in ("ready", "draining"):
                specs.setdefault(each.spec.address, replace(each.spec, leaving=True))
        drained, self._drained_earlier = self._drained_earlier, ()
        await self._registry.update(
            [replace(spec, drained=spec.name in drained) for spec in specs.values()]
        )

    async def _follow(self, pool: DnsPool) -> None:
        last_error = ""
        while True:
            old = self._addresses.get(str(pool), ())
            try:
                new = await start_on_daemon_thread(partial(_look_up, pool))
            except OSError as error:
                if (text := error.strerror or str(error)) != last_error:
                    kept = "Keeping its last addresses" if old else "Trying again"
                    _log.warning("Cannot look up %s: %s. %s.", pool.host, text, kept)
                last_error = text
                self._failing.add(pool)
            else:
                if last_error or set(new) != set(old):
                    _log.info("The %s workers at %s are %s", pool.role, pool, ", ".join(new))
                self._addresses[str(pool)], last_error = new, ""
                self._failing.discard(pool)
            await asyncio.sleep(LOOK_UP_EVERY_S)


def _look_up(pool: DnsPool) -> list[str]:
    """The name's IPv4 addresses or, if it has none, its IPv6 addresses, each as HOST:PORT.

    A dual-stack service lists every worker in both families, so only one family can be used.
    """
    answers = socket.getaddrinfo(pool.host, pool.port, type=socket.SOCK_STREAM)
    found = {ipaddress.ip_address(address[0]) for *_, address in answers}
    chosen = {each for each in found if each.version == 4} or found
    return [join_address(str(each), pool.port) for each in sorted(chosen, key=int)]
