"""The scheduler's process: it serves the links of its front ends, and relays tokens to them."""

import asyncio
import contextlib
import logging
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from phasesplit.core.errors import PhasesplitError, StartupError
from phasesplit.core.host.machine import allow_many_files
from phasesplit.model import source
from phasesplit.rpc.key_list import KeySettings
from phasesplit.rpc.worker_messages import encode_sampled
from phasesplit.v1 import frontend_pb2
from router.link import messages
from router.link.framing import FramedProtocol, check_private
from router.rate_limits import RateLimiter
from router.scheduler import TICK_S, SchedulerService
from router.scheduling.request import Request, RequestState, ignore_change, plain_token
from router.settings import RouterSettings

_BATCH_S = 0.001
"""How long packed tokens wait for other workers' reports, to share a frame with them."""
_MAX_UNSENT_BYTES = 256 << 20
"""A front end that is this far behind loses its link. If it recovers, it resubmits."""

_log = logging.getLogger(__name__)


class SchedulerServer(Collector):
    def __init__(self, model: str, settings: RouterSettings, name: str, socket_path: str) -> None:
        self.service = SchedulerService(name or model, source.locate(model), settings)
        self.registry = self.service.registry
        self.wait_until_ready = self.service.wait_for_workers
        self.links: set[FrontEndLink] = set()
        self._rate_limiter = RateLimiter()
        self._socket = _bind(socket_path)
        self._flush_timer: asyncio.TimerHandle | None = None
        self.service.dispatcher.on_packed_tokens = self._flush_later
        self.service.metrics.registry.register(self)

    async def run(self) -> None:
        """Serve until cancelled."""
        allow_many_files()
        server = await asyncio.get_running_loop().create_unix_server(
            lambda: FrontEndLink(self.service, self._rate_limiter, self.links), sock=self._socket
        )
        try:
            while True:
                await asyncio.sleep(TICK_S)
                self.service.tick()
                for link in list(self.links):
                    link.tick()
        finally:
            server.close()
            for link in list(self.links):
                link.transport.abort()
            await self.registry.update([])

    async def finish_requests(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for a moment with no request. Front ends do the refusing."""
        deadline_s = time.monotonic() + timeout_s
        while any(link.relays for link in self.links) and time.monotonic() < deadline_s:
            await asyncio.sleep(TICK_S)

    def _flush_later(self) -> None:
        if not self._flush_timer:
            self._flush_timer = asyncio.get_running_loop().call_later(_BATCH_S, self._flush)

    def _flush(self) -> None:
        self._flush_timer = None
        for link in self.links:
            if link.packed_tokens:
                link.flush()

    def collect(self) -> Iterator[Metric]:
        labels = ["frontend"]
        requests = GaugeMetricFamily(
            "phasesplit_frontend_requests", "Unfinished requests on this front end.", labels=labels
        )
        cpu = CounterMetricFamily(
            "phasesplit_frontend_cpu_seconds", "CPU time used by this front end.", labels=labels
        )
        for name, link in {link.name: link for link in self.links if link.name}.items():
            requests.add_metric([name], len(link.relays))
            cpu.add_metric([name], link.cpu_s)
        yield from (requests, cpu)


class FrontEndLink(FramedProtocol):
    def __init__(
        self, service: SchedulerService, rate_limiter: RateLimiter, links: set["FrontEndLink"]
    ) -> None:
        """It is in `links` while it is connected."""
        super().__init__()
        self.name, self.cpu_s = "", 0.0
        self.relays: dict[int, _Relay] = {}
        """The unfinished requests, by the front end's ids."""
        self.packed_tokens: list[int] = []
        """Request ids and token ids in turn. They follow the events in `_outbox`."""
        self._outbox = frontend_pb2.SchedulerMessage()
        self._service = service
        self._rate_limiter = rate_limiter
        self._links = links
        self._queries: set[asyncio.Task[None]] = set()
        self._sent_cluster: frontend_pb2.ClusterInfo | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._links.add(self)
        self.tick()

    def connection_lost(self, error: Exception | None) -> None:
        self._links.discard(self)
        for task in self._queries:
            task.cancel()
        relays = [relay for each in list(self.relays) if (relay := self.drop(each))]
        if relays:
            _log.warning("Lost %s. Requests to cancel: %d.", self.name, len(relays))
        self._service.call_metrics.outcomes["cancelled"] += len({each.call_id for each in relays})
        # Queued requests first, or each would be placed in the room that a running one frees.
        for relay in sorted(relays, key=lambda each: each.request.is_running):
            self._service.dispatcher.cancel(relay.request)

    def tick(self) -> None:
        service = self._service
        cluster = frontend_pb2.ClusterInfo(**service.info._asdict(), can_serve=service.can_serve)
        if cluster != self._sent_cluster:
            self._sent_cluster = cluster
            self.add_event(0).cluster.CopyFrom(cluster)
        for relay in self.relays.values():
            relay.send_new_state()
        if self.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.transport.abort()

    def drop(self, request_id: int) -> "_Relay | None":
        """Stop relaying a request. That breaks a cycle, so its images are freed at once."""
        if relay := self.relays.pop(request_id, None):
            relay.request.on_change, relay.request.relay_buffer = ignore_change, None
        return relay

    def add_event(self, event_id: int) -> frontend_pb2.SchedulerEvent:
        """Return a new event to fill in, which follows the tokens that have been packed so far."""
        self._seal_tokens()
        self.flush_soon()
        return self._outbox.events.add(id=event_id)

    def take_frame(self) -> bytes:
        self._seal_tokens()
        outbox, self._outbox = self._outbox, frontend_pb2.SchedulerMessage()
        return outbox.SerializeToString()

    def _seal_tokens(self) -> None:
        if values := self.packed_tokens:
            self._outbox.events.add(packed_tokens=struct.pack(f"{len(values)}q", *values))
            values.clear()

    def frame_received(self, frame: bytes) -> None:
        dispatcher = self._service.dispatcher
        for command in frontend_pb2.FrontEndMessage.FromString(frame).commands:
            match kind := command.WhichOneof("kind"):
                case "report":
                    self.name, self.cpu_s = command.report.name, command.report.cpu_s
                    self._service.call_metrics.add(command.report.call_metrics)
                case "submit":
                    with self._answering(command.id):
                        self._submit(command.id, command.submit)
                case "charge":
                    with self._answering(command.id) as answer:
                        answer.body = self._charge(command.charge).SerializeToString()
                case "adjust":
                    self._rate_limiter.adjust(command.adjust.name, command.adjust.tokens)
                case "finish" | "cancel":
                    if relay := self.drop(command.id):
                        getattr(dispatcher, kind)(relay.request)
                case "pause" | "resume":
                    if relay := self.relays.get(command.id):
                        getattr(dispatcher, kind)(relay.request)
                case _:
                    self._queries.add(task := asyncio.create_task(self._answer_query(command)))
                    task.add_done_callback(self._queries.discard)

    def _submit(self, call_id: int, message: frontend_pb2.Submission) -> None:
        submission, ids = messages.decode_submission(message)
        now_s = time.monotonic()
        for request in submission.requests:
            request.enter(RequestState.INACTIVE, now_s)  # Ends its wait for a new scheduler.
        self._service.submit_now(submission)
        for request_id, request in zip(ids, submission.requests, strict=True):
            self.relays[request_id] = _Relay(self, request_id, call_id, request)

    def _charge(self, charge: frontend_pb2.Charge) -> frontend_pb2.Balance:
        key = KeySettings(charge.name, charge.rpm, charge.tpm)
        balance = self._rate_limiter.charge_now(key, charge.requests, charge.tokens)
        return frontend_pb2.Balance(**balance._asdict())

    async def _answer_query(self, command: frontend_pb2.FrontEndCommand) -> None:
        service = self._service
        with self._answering(command.id) as answer:
            match command.WhichOneof("kind"):
                case "status":
                    answer.body = service.status().SerializeToString()
                case "metrics":
                    answer.body = await service.get_metrics()
                case "live":
                    answer.body = await service.get_live()
                case "scale":
                    answer.body = (await service.scale(command.scale)).SerializeToString()
                case "drain":
                    answer.body = (await service.drain(command.drain)).SerializeToString()

    @contextlib.contextmanager
    def _answering(self, command_id: int) -> Iterator[frontend_pb2.Answer]:
        """Send an answer when the block ends. An error fails that one call, and not the link."""
        answer = frontend_pb2.Answer()
        try:
            yield answer
        except Exception as error:
            if not isinstance(error, PhasesplitError):
                _log.exception("A command of %s failed", self.name)
                error = PhasesplitError("The server failed. Its log has the cause.")
            answer.failure.CopyFrom(messages.encode_failure(error))
        self.add_event(command_id).answer.CopyFrom(answer)


class _Relay:
    """Passes one request's state on to its front end, and the tokens that miss the fast path."""

    def __init__(self, link: FrontEndLink, request_id: int, call_id: int, request: Request) -> None:
        self.request = request
        self.call_id = call_id
        self._link = link
        self._sent_since_s = 0.0
        """When the state that was last sent began."""
        request.on_change = self._on_change
        request.relay_buffer, request.relay_id = link.packed_tokens, request_id

    def send_new_state(self) -> None:
        """So that a call that its front end ends is logged with the stage that it reached."""
        if self.request.state_since_s != self._sent_since_s:
            self._add_update()

    def _on_change(self) -> None:
        request, link = self.request, self._link
        # An end or an error is always a change of state, and a first token sets `cached_tokens`.
        is_only_token = request.state_since_s == self._sent_since_s and len(request.tokens) > 1
        if is_only_token and request.sampling.logprobs is None:
            link.packed_tokens += request.relay_id, request.tokens[-1].token_id
            link.flush_soon()
            return
        update = link.add_event(request.relay_id).update if is_only_token else self._add_update()
        if request.tokens:
            update.position, token = len(request.tokens) - 1, request.tokens[-1]
            update.token.CopyFrom(encode_sampled(token))
            request.tokens[-1] = plain_token(token.token_id)  # Frees its logprobs.
        update.finish_reason = request.finish_reason or ""
        if request.error:
            update.failure.CopyFrom(messages.encode_failure(request.error))
        if request.finish_reason or request.error:
            link.drop(request.relay_id)

    def _add_update(self) -> frontend_pb2.RequestUpdate:
        request = self.request
        self._sent_since_s = request.state_since_s
        update = self._link.add_event(request.relay_id).update
        update.progress.CopyFrom(messages.encode_progress(request))
        return update


def _bind(socket_path: str) -> socket.socket:
    path, bound = Path(socket_path), socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        check_private(socket_path)
        path.unlink(missing_ok=True)  # An earlier scheduler's.
        bound.bind(socket_path)
    except OSError as error:
        reason = error.strerror or error
        raise StartupError(f"Cannot listen on {path}: {reason}. Check TMPDIR.") from None
    return bound
