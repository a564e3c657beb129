"""The router's workers: who is listed, who may join, and who is leaving."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.events import Command
from phasesplit.core.fingerprint import Fingerprint, differences, digest
from phasesplit.v1 import worker_pb2
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES
from router.settings import RouterSettings
from router.workers.connection import WorkerConnection
from router.workers.spec import WorkerSpec, missing_phase

DRAIN_GRACE_S = 30.0


class WorkerRegistry:
    def __init__(self, model: Fingerprint, settings: RouterSettings) -> None:
        self.connections: dict[str, WorkerConnection] = {}
        self.max_model_len = 0
        self.model_digest = ""
        # A random start keeps a restarted router's attempts apart from its predecessor's.
        self.dispatcher = Dispatcher(
            POLICIES[settings.policy],
            self._send,
            time.monotonic,
            secrets.randbits(62),
            settings.max_queued,
            settings.slo,
        )
        self._model = model
        self._first_worker: Fingerprint = {}
        self._access = settings.workers

    async def update(self, specs: Sequence[WorkerSpec]) -> None:
        """Make the workers exactly these. One with a new address gets a new link."""
        addresses = {spec.name: spec.address for spec in specs}
        for name, connection in list(self.connections.items()):
            if addresses.get(name) != connection.spec.address:
                await connection.close()
                if name not in addresses:
                    del self.connections[name]
        for spec in specs:
            known = self.connections.get(spec.name)
            if known and known.spec.address == spec.address:
                if known.spec.leaving and not spec.leaving:
                    known.drain(None)
                known.spec = spec
            else:
                connection = WorkerConnection(
                    spec, self.dispatcher, self._access, self._incompatibility
                )
                self.connections[spec.name] = connection

    def drain(self, name: str, grace_s: float | None) -> WorkerConnection:
        """Begin to drain a worker, or with None, put it back to work."""
        connection = self.connections.get(name)
        if connection is None:
            raise InvalidRequest(
                f"There is no worker {name[:100]!r}. `phasesplit status` lists them."
            )
        if grace_s is not None and not connection.worker:
            raise InvalidRequest(f"{name} is {connection.state}, and has nothing to drain.")
        if grace_s is not None and not self._can_spare(
            connection, self.dispatcher.cluster.allows_borrowing
        ):
            raise InvalidRequest(f"No other worker could take over from {name}. Add one first.")
        connection.drain(None if grace_s is None else time.monotonic() + grace_s)
        return connection

    def tick(self) -> None:
        for name, connection in self.connections.items():
            if (
                connection.spec.leaving
                and connection.state == "ready"
                and self._can_spare(connection, False)
            ):
                self.drain(name, DRAIN_GRACE_S)
            if (
                connection.worker
                and connection.evict_at_s is not None
                and time.monotonic() >= connection.evict_at_s
            ):
                self.dispatcher.evict(connection.worker)
        self.dispatcher.tick()

    def _can_spare(self, connection: WorkerConnection, one_pool_will_do: bool) -> bool:
        others = [
            each
            for each in self.connections.values()
            if each is not connection and each.state == "ready"
        ]
        has_both = missing_phase(Counter(each.spec.role for each in others)) is None
        return has_both or (one_pool_will_do and bool(others))

    def _send(self, name: str, command: Command) -> None:
        self.connections[name].send(command)

    def _incompatibility(self, hello: worker_pb2.Hello) -> str:
        if mismatch := differences(self._model, hello.fingerprint):
            return f"its model is not the router's: {mismatch}"
        # The first worker settles what the router's config cannot: weights, dtype and length.
        if mismatch := differences(self._first_worker, hello.fingerprint):
            return f"it differs from the other workers: {mismatch}"
        self._first_worker, self.max_model_len = dict(hello.fingerprint), hello.max_model_len
        self.model_digest = digest(self._first_worker)
        return ""
