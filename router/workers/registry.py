"""The router's list of workers: connects to them, checks their model, and drains them."""

import logging
import time
from collections.abc import Sequence

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.kv.fingerprint import Fingerprint, differences, digest
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.v1 import worker_pb2
from router.scheduling.dispatcher import Dispatcher
from router.workers.connection import WorkerConnection
from router.workers.spec import WorkerSpec, can_serve

DRAIN_GRACE_S = 30.0

_log = logging.getLogger(__name__)


class WorkerRegistry:
    def __init__(self, dispatcher: Dispatcher, model: Fingerprint, access: WorkerAccess) -> None:
        self.connections: dict[str, WorkerConnection] = {}
        self.max_model_len = 0
        self.model_digest = ""
        self._dispatcher = dispatcher
        self._model = model
        self._fingerprint: Fingerprint = {}
        self._access = access

    async def update(self, specs: Sequence[WorkerSpec]) -> None:
        """Replace the list of workers. A worker whose address has changed gets a new connection."""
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
                self.connections[spec.name] = WorkerConnection(
                    spec, self._dispatcher, self._access, self._incompatibility
                )

    def find(self, name: str) -> WorkerConnection:
        if name not in self.connections:
            raise InvalidRequest(
                f"There is no worker {name[:100]!r}. `phasesplit status` lists them."
            )
        return self.connections[name]

    def drain(self, name: str, grace_s: float | None) -> WorkerConnection:
        """Start draining a worker. With `grace_s` None, return it to service."""
        connection = self.find(name)
        if grace_s is None:
            connection.drain(None)
            _log.info("%s takes requests again.", name)
            return connection
        if not connection.worker:
            raise InvalidRequest(f"{name} is {connection.state}, and has nothing to drain.")
        if not self._can_spare(connection, may_borrow=True):
            raise InvalidRequest(f"No other worker could take over from {name}. Add one first.")
        connection.drain(time.monotonic() + grace_s)
        _log.info(
            "Draining %s, %s. Requests that may run on it for %g s more: %d.",
            name,
            "which will then stop" if connection.is_leaving else "as an administrator asked",
            grace_s,
            len(self._dispatcher.requests_needing(connection.worker)),
        )
        return connection

    def tick(self) -> None:
        """Drain the workers that are leaving, and move their requests when the grace ends."""
        for name, each in self.connections.items():
            each.raise_if_failed()
            is_leaving = each.is_leaving and each.state == "ready"
            if is_leaving and self._can_spare(each, may_borrow=each.spec.makes_room):
                self.drain(name, DRAIN_GRACE_S)
            if each.worker and each.empty_at_s is not None and time.monotonic() >= each.empty_at_s:
                self._dispatcher.migrator.empty(each.worker)

    def _can_spare(self, connection: WorkerConnection, may_borrow: bool) -> bool:
        others = (c for c in self.connections.values() if c is not connection)
        pools = [each.spec.role for each in others if each.state == "ready"]
        return can_serve(pools, may_borrow and self._dispatcher.cluster.allows_borrowing)

    def _incompatibility(self, hello: worker_pb2.Hello) -> str:
        if mismatch := differences(self._model, hello.fingerprint):
            return f"its model is not the router's: {mismatch}"
        # The workers fix what config.json does not: the weights, dtype and context length. Until a
        # request has run, the majority decides, whichever worker happened to connect first.
        offered = [each.fingerprint for each in self.connections.values()]
        outvotes = offered.count(dict(hello.fingerprint)) > offered.count(self._fingerprint)
        if outvotes and not self._dispatcher.attempts:
            self._fingerprint = {}
            for connection in self.connections.values():
                connection.reconnect()
        if mismatch := differences(self._fingerprint, hello.fingerprint):
            return f"it differs from the other workers: {mismatch}"
        self._fingerprint, self.max_model_len = dict(hello.fingerprint), hello.max_model_len
        self.model_digest = digest(self._fingerprint)
        return ""
