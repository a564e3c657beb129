"""The part of the router that exists once: the dispatcher, the workers' links and the metrics.

The APIs use it through `Scheduler`. In the default single process that is `SchedulerService`
itself. In a front end it is `link.client.RemoteScheduler`.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from google.protobuf.json_format import MessageToDict
from prometheus_client import generate_latest
from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest, Overloaded, StartupError, Timeout
from phasesplit.core.events import Command, WorkerLoad
from phasesplit.model.config import read_config
from phasesplit.v1.admin_pb2 import DrainRequest, DrainResponse, PoolSizes
from phasesplit.v1.inference_pb2 import StatusResponse
from router.outputs.call_metrics import CallMetrics
from router.outputs.generation import RequestControl
from router.outputs.metrics import Metrics
from router.scheduling.cluster_state import ClusterState
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.placement import Reason
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Request
from router.scheduling.worker_state import Role
from router.settings import RouterSettings
from router.workers.pools import PoolControl
from router.workers.registry import DRAIN_GRACE_S, WorkerRegistry

TICK_S = 0.25
NO_WORKER = "A phase has no worker."
_SLOW_WORKER_WAIT_S = 5.0
_REFUSAL_WAIT_S = 1.0
_POLL_S = 0.02
_MAX_GRACE_S = 86_400

_log = logging.getLogger(__name__)


class ClusterInfo(NamedTuple):
    """What validating a call needs to know about the workers. Empty until the first has joined."""

    max_model_len: int = 0
    peak_capacity_tokens: int = 0
    model_digest: str = ""


class Submission(NamedTuple):
    """The requests of one call, which are queued or refused together."""

    tenant: bytes
    requests: Sequence[Request]
    is_resumed: bool = False
    deadline_s: float | None = None
    has_stop_strings: bool = False
    is_admitted: bool = False
    """An earlier scheduler admitted the call, so it is never refused."""


class Scheduler(Protocol):
    call_metrics: CallMetrics

    @property
    def control(self) -> RequestControl: ...

    @property
    def info(self) -> ClusterInfo: ...

    @property
    def unready_reason(self) -> str:
        """Why no request can be served now, or "" if one can."""

    async def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """Raise Overloaded if the queue is known to be full. `submit` has the last word."""

    async def submit(self, submission: Submission) -> None:
        """Queue all of a call's requests, or raise and queue none."""

    async def get_status(self) -> StatusResponse: ...

    async def get_metrics(self) -> bytes:
        """The body of /metrics."""

    async def get_live(self) -> bytes:
        """The body of /live, which the live page polls."""

    async def scale(self, sizes: PoolSizes) -> PoolSizes: ...

    async def drain(self, request: DrainRequest) -> DrainResponse: ...


class SchedulerService:
    def __init__(self, model: str, folder: Path, settings: RouterSettings) -> None:
        self.pools: PoolControl | None = None
        """Set by `serve`. A router that was given a fixed list of workers has none."""
        self._model_name = settings.model_names[0] if settings.model_names else model
        self._config = read_config(folder)
        self._policy_name, policy = settings.policy, POLICIES[settings.policy]
        cluster = ClusterState(policy.allows_borrowing, settings.slo)
        # Attempt ids start at random, so that a restarted router does not reuse any.
        self.dispatcher = self.control = Dispatcher(
            cluster, policy, self._send, time.monotonic, secrets.randbits(62), settings.max_queued
        )
        self.registry = WorkerRegistry(
            self.dispatcher, self._config.fingerprint(), settings.workers
        )
        self.call_metrics = CallMetrics(settings.log_requests)
        self.metrics = Metrics(self.call_metrics, self.dispatcher, self.status)

    @property
    def can_serve(self) -> bool:
        return self.dispatcher.cluster.capacity_tokens > 0

    @property
    def unready_reason(self) -> str:
        return "" if self.can_serve else NO_WORKER

    @property
    def info(self) -> ClusterInfo:
        registry, capacity_tokens = self.registry, self.dispatcher.peak_capacity_tokens
        return ClusterInfo(registry.max_model_len, capacity_tokens, registry.model_digest)

    def tick(self) -> None:
        """Call this every `TICK_S`."""
        self.registry.tick()
        self.dispatcher.tick()
        if self.pools:
            self.pools.tick(time.monotonic())

    async def wait_for_workers(self) -> None:
        """Wait for all workers, or for 5 s after there are enough to serve both phases."""
        cluster, waited_s, refused_s = self.dispatcher.cluster, 0.0, 0.0
        while waited_s < _SLOW_WORKER_WAIT_S:
            connections = self.registry.connections.values()
            refused = [each for each in connections if each.state == "refused"]
            if cluster.prefill_pool and cluster.decode_pool:
                if all(each.state in ("ready", "refused") for each in connections):
                    break
                waited_s += _POLL_S
            elif refused and all(each.state in ("ready", "refused") for each in connections):
                # A refusal may be undone when the next worker changes the majority.
                refused_s += _POLL_S
                if refused_s > _REFUSAL_WAIT_S:
                    name, address = refused[0].spec.name, refused[0].spec.address
                    raise StartupError(f"Cannot use {name} at {address}: {refused[0].detail}.")
            await asyncio.sleep(_POLL_S)
        if self.status().ttft_s:  # Only the adaptive policy has one.
            _log.info("The SLO is a TTFT of %.3g s and an ITL of %.3g s.", *cluster.slo)

    async def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        with self._metered(()):
            self.dispatcher.queue.check_room(tenant, is_resumed)

    async def submit(self, submission: Submission) -> None:
        self.submit_now(submission)

    def submit_now(self, submission: Submission) -> None:
        with self._metered(submission.requests):
            self._queue_all(submission)

    @contextlib.contextmanager
    def _metered(self, requests: Sequence[Request]) -> Iterator[None]:
        """Tell the autoscaler, if there is one, that these requests were admitted or refused."""
        autoscaler = self.pools.autoscaler if self.pools else None
        try:
            yield
        except (Overloaded, Timeout):
            if autoscaler:
                autoscaler.meter.record_refusal()
            raise
        if autoscaler:
            for request in requests:
                autoscaler.meter.record_arrival(request)

    def _queue_all(self, submission: Submission) -> None:
        dispatcher, deadline_s = self.dispatcher, submission.deadline_s
        if not submission.is_admitted:
            dispatcher.queue.check_room(submission.tenant, submission.is_resumed)
        try:
            for request in submission.requests:
                if deadline_s is not None and not submission.is_resumed:
                    left_s = deadline_s - time.monotonic()
                    dispatcher.check_deadline(request, left_s, submission.has_stop_strings)
                dispatcher.submit(request)
        except Exception:
            for request in reversed(submission.requests):
                dispatcher.cancel(request)
            raise

    async def scale(self, sizes: PoolSizes) -> PoolSizes:
        changes = {Role(field.name): size for field, size in sizes.ListFields()}
        resized = self._managed_pools().scale(changes)
        return PoolSizes(**{role.value: size for role, size in resized.items()})

    async def drain(self, request: DrainRequest) -> DrainResponse:
        if request.restart:
            return DrainResponse(restarting=self._restart(request))
        grace_s = request.grace_s if request.HasField("grace_s") else DRAIN_GRACE_S
        if not 0 <= grace_s <= _MAX_GRACE_S:
            raise InvalidRequest(f"The grace is {grace_s} s. It must be from 0 to {_MAX_GRACE_S}.")
        connection = self.registry.drain(request.worker, None if request.undo else grace_s)
        while connection.state == "draining":
            await asyncio.sleep(0.05)
        return DrainResponse()

    def _restart(self, request: DrainRequest) -> list[str]:
        pools, registry = self._managed_pools(), self.registry
        if request.undo or request.HasField("grace_s"):
            raise InvalidRequest("`restart` cannot be combined with `undo` or `grace_s`.")
        named = [registry.find(request.worker)] if request.worker else []
        connections = named or registry.connections.values()
        names = [each.spec.name for each in connections if not each.spec.leaving]
        pools.restart(names)
        return names

    def _managed_pools(self) -> PoolControl:
        if self.pools is None:
            raise InvalidRequest(
                "This router does not manage its workers. "
                "Only `phasesplit serve` can start and stop them."
            )
        return self.pools

    async def get_status(self) -> StatusResponse:
        return self.status()

    async def get_metrics(self) -> bytes:
        return generate_latest(self.metrics.registry)

    async def get_live(self) -> bytes:
        status = MessageToDict(self.status(), True, preserving_proto_field_name=True)
        loads, queue = self.dispatcher.cluster.workers, self.dispatcher.queue
        next_tokens = next((request.demand.num_prefill_tokens for request in queue), 0)
        for worker in status["workers"]:
            known = loads.get(worker["name"])
            load = known.load if known else WorkerLoad()
            worker |= {"pending_prompts": load.num_prefills, "pending_tokens": load.prefill_tokens}
            blocks = known.rules.blocks_needed(next_tokens) if known else 0
            worker["is_full"] = bool(known and not known.has_room(blocks, generates=True))
        totals = {"kv_bytes": self.dispatcher.kv_bytes, **self.call_metrics.snapshot()}
        totals |= self.dispatcher.cluster.counts._asdict()
        return to_json({"now_s": time.monotonic(), **status, **totals}, inf_nan_mode="null")

    def status(self) -> StatusResponse:
        status = StatusResponse(model=self._model_name, queued=len(self.dispatcher.queue))
        status.vocab_size = self._config.vocab_size
        status.policy = self._policy_name
        cluster, routes = self.dispatcher.cluster, self.dispatcher.recent_routes
        status.pending_prompt_tokens = cluster.pending_prompt_tokens
        status.predicted_wait_s = cluster.predicted_wait_s
        status.split_share, status.split_summary = routes.share(Reason.SPLIT), routes.summary()
        if self._policy_name is PolicyName.ADAPTIVE:
            status.ttft_s, status.token_gap_s = cluster.slo
        for name, connection in self.registry.connections.items():
            worker = status.workers.add(
                name=name,
                role=connection.spec.role,
                pool=connection.spec.role,
                state=connection.state,
                detail=connection.detail,
                address=connection.spec.address,
                pid=connection.hello.pid,
            )
            if state := connection.worker:
                worker.role, worker.borrowed = state.role, bool(state.borrowed_for)
                worker.tensor_parallel = len(state.follower_ports) + 1
                worker.running, worker.used_blocks = state.load.sequences, state.load.blocks
                worker.total_blocks, worker.cached_blocks = state.total_blocks, state.cached_blocks
                worker.prompt_tokens, worker.cached_tokens = (
                    state.prompt_tokens,
                    state.cached_tokens,
                )
        for sender, receiver, rate in cluster.kv_links():
            link = status.kv_links.add(sender=sender.name, receiver=receiver.name)
            link.transport, link.bytes_per_s = rate.transport, rate.bytes_per_s
        if self.pools:
            self.pools.add_to_status(status)
        return status

    def _send(self, worker_name: str, command: Command) -> None:
        self.registry.connections[worker_name].send(command)
