"""A front end's view of its scheduler.

The front end keeps each request with its tokens. When the scheduler dies, the streams wait, and the
front end resubmits them to the next one. Their callers see only a pause.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self, cast

from phasesplit.core.errors import Overloaded, PhasesplitError, StartupError, Unavailable
from phasesplit.core.sampling import FinishReason
from phasesplit.rpc.key_list import KeySettings
from phasesplit.rpc.worker_messages import decode_sampled
from phasesplit.v1 import frontend_pb2
from phasesplit.v1.admin_pb2 import DrainRequest, DrainResponse, PoolSizes
from phasesplit.v1.inference_pb2 import StatusResponse
from router.link import messages
from router.link.framing import FramedProtocol, check_private
from router.outputs.call_metrics import CallMetrics
from router.rate_limits import Balance
from router.scheduler import NO_WORKER, ClusterInfo, Submission
from router.scheduling.dispatcher import UNSERVABLE_TIMEOUT_S
from router.scheduling.request import Request, RequestState, plain_token

_RETRY_AFTER_S = 0.05
_RESTARTING = "The scheduler is restarting. Try again shortly."

_log = logging.getLogger(__name__)


class _Link(FramedProtocol):
    def __init__(
        self,
        on_connected: Callable[["_Link"], None],
        on_event: Callable[[frontend_pb2.SchedulerEvent], None],
    ) -> None:
        super().__init__()
        self._on_connected = on_connected
        self.closed = asyncio.Event()
        self._on_event = on_event
        self._outbox = frontend_pb2.FrontEndMessage()

    def send(self, command_id: int, **kind: Any) -> None:
        self._outbox.commands.add(id=command_id, **kind)
        self.flush_soon()

    def take_frame(self) -> bytes:
        outbox, self._outbox = self._outbox, frontend_pb2.FrontEndMessage()
        return outbox.SerializeToString()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._on_connected(self)

    def frame_received(self, frame: bytes) -> None:
        for event in frontend_pb2.SchedulerMessage.FromString(frame).events:
            self._on_event(event)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


class RemoteScheduler:
    """Implements `Scheduler`, `RequestControl` and `RateLimits` over the link."""

    def __init__(self, name: str, socket_path: str, logs_requests: bool) -> None:
        self.call_metrics = CallMetrics(logs_requests)
        self.info = ClusterInfo()
        """The latest from a scheduler that had workers."""
        self._name = name
        self._socket_path = socket_path
        self._link: _Link | None = None
        self._can_serve = False
        self._lost_at_s: float | None = None
        """Set from the loss of a scheduler until the requests have been resubmitted."""
        self._was_full = False
        self._new_ids = itertools.count(1)
        self._requests: dict[int, Request] = {}
        """The unfinished requests, by id."""
        self._ids: dict[Request, tuple[int, int]] = {}
        """Each one's id, and its call's."""
        self._answers: dict[int, Callable[[frontend_pb2.Answer], None]] = {}
        """What to do with the answer to each command that awaits one."""

    @property
    def control(self) -> Self:
        return self

    @property
    def unready_reason(self) -> str:
        if self._lost_at_s is not None:
            return _RESTARTING
        return "" if self._can_serve else NO_WORKER

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep connecting to the scheduler for the body of a `with`."""
        self._connecting = asyncio.create_task(self._reconnect_loop())
        try:
            await asyncio.sleep(_RETRY_AFTER_S)  # So that a restarted front end refuses no call.
            yield
        finally:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])

    def tick(self) -> None:
        if self._connecting.done():
            self._connecting.result()  # It ends only through a bug. Raise its exception.
        self._report()
        if self._lost_at_s and time.monotonic() - self._lost_at_s >= UNSERVABLE_TIMEOUT_S:
            reason = f"No scheduler could serve the request for {UNSERVABLE_TIMEOUT_S:g} s."
            self._fail(list(self._ids), Unavailable(reason))

    async def check_room(self, tenant: bytes, is_resumed: bool) -> None:
        """This takes a round trip, so it asks only if the last answer was that there is none."""
        if self._was_full or self._lost_at_s:
            await self.submit(Submission(tenant, (), is_resumed))

    async def submit(self, submission: Submission) -> None:
        if self._lost_at_s:
            raise Unavailable(_RESTARTING)
        # A stream that was resumed after its last token has nothing left to generate.
        requests = [each for each in submission.requests if not each.finish_reason]
        call_id, now_s = next(self._new_ids), time.monotonic()
        ids = [next(self._new_ids) for _ in requests]
        message = messages.encode_submission(submission._replace(requests=requests), ids)
        for request_id, request in zip(ids, requests, strict=True):
            self._requests[request_id], self._ids[request] = request, (request_id, call_id)
            request.enter(RequestState.QUEUED, now_s)
        try:
            await self._ask(submit=message)
            self._was_full = False
        except BaseException as error:
            self._was_full |= isinstance(error, Overloaded)
            for request in reversed(requests):
                self.cancel(request)
            raise

    def finish(self, request: Request) -> None:
        self._command(request, "finish")
        self._forget(request)

    def cancel(self, request: Request) -> None:
        self._command(request, "cancel")
        self._forget(request)

    def pause(self, request: Request) -> None:
        self._command(request, "pause")

    def resume(self, request: Request) -> None:
        self._command(request, "resume")

    async def charge(self, key: KeySettings, requests: int, tokens: int) -> Balance:
        charge = frontend_pb2.Charge(**key._asdict(), requests=requests, tokens=tokens)
        balance = frontend_pb2.Balance.FromString(await self._ask(charge=charge))
        return Balance(balance.is_accepted, balance.used_requests, balance.used_tokens)

    def adjust(self, name: str, tokens: int) -> None:
        if self._link:
            self._link.send(0, adjust=frontend_pb2.Charge(name=name, tokens=tokens))

    async def get_status(self) -> StatusResponse:
        return StatusResponse.FromString(await self._ask(status=True))

    async def get_metrics(self) -> bytes:
        self._report()
        return await self._ask(metrics=True)

    async def get_live(self) -> bytes:
        self._report()
        return await self._ask(live=True)

    async def scale(self, sizes: PoolSizes) -> PoolSizes:
        return PoolSizes.FromString(await self._ask(scale=sizes))

    async def drain(self, request: DrainRequest) -> DrainResponse:
        return DrainResponse.FromString(await self._ask(drain=request))

    async def _ask(self, **kind: Any) -> bytes:
        if self._link is None:
            raise Unavailable(_RESTARTING)
        answered: asyncio.Future[frontend_pb2.Answer] = asyncio.Future()
        command_id = next(self._new_ids)
        self._answers[command_id] = lambda a: None if answered.done() else answered.set_result(a)
        self._link.send(command_id, **kind)
        if (answer := await answered).HasField("failure"):
            raise messages.decode_failure(answer.failure)
        return answer.body

    def _command(self, request: Request, kind: str) -> None:
        if self._link and (ids := self._ids.get(request)):
            self._link.send(ids[0], **{kind: True})

    def _report(self) -> None:
        if self._link:
            report = frontend_pb2.FrontEndReport(
                name=self._name, cpu_s=time.process_time(), call_metrics=self.call_metrics.take()
            )
            self._link.send(0, report=report)

    def _forget(self, request: Request) -> None:
        if ids := self._ids.pop(request, None):
            del self._requests[ids[0]]
            request.enter(RequestState.INACTIVE, time.monotonic())

    def _fail(self, requests: Iterable[Request], error: PhasesplitError) -> None:
        for request in filter(self._ids.__contains__, requests):
            self._forget(request)
            request.error = error
            request.on_change()

    async def _reconnect_loop(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                check_private(self._socket_path)
                _, link = await loop.create_unix_connection(
                    lambda: _Link(self._on_connected, self._on_event), self._socket_path
                )
            except (OSError, StartupError):  # The scheduler reports what is wrong with the path.
                await asyncio.sleep(_RETRY_AFTER_S)
                continue
            try:
                await link.closed.wait()
            except asyncio.CancelledError:
                self._report()  # The last calls still count.
                link.flush()
                link.transport.close()
                raise
            finally:
                self._link = None
            self._on_lost()
            await asyncio.sleep(_RETRY_AFTER_S)

    def _on_connected(self, link: _Link) -> None:
        self._link = link
        self._report()

    def _on_lost(self) -> None:
        now_s = time.monotonic()
        self._lost_at_s, self._can_serve = self._lost_at_s or now_s, False
        if self._ids:
            _log.warning(
                "%s lost the scheduler. Requests to resubmit: %d.", self._name, len(self._ids)
            )
        for request in self._ids:
            request.recoveries += request.is_running
            request.enter(RequestState.QUEUED, now_s)
        answers, self._answers = self._answers, {}
        for take in answers.values():
            take(frontend_pb2.Answer(failure=messages.encode_failure(Unavailable(_RESTARTING))))

    def _on_event(self, event: frontend_pb2.SchedulerEvent) -> None:
        match event.WhichOneof("kind"):
            case "packed_tokens":
                requests, values = self._requests, iter(memoryview(event.packed_tokens).cast("q"))
                for request_id, token_id in zip(values, values, strict=True):
                    if request := requests.get(request_id):
                        request.tokens.append(plain_token(token_id))
                        request.on_change()
            case "update":
                if request := self._requests.get(event.id):
                    self._update(request, event.update)
            case "answer":
                self._answers.pop(event.id)(event.answer)
            case "cluster":
                self._set_cluster(event.cluster)

    def _update(self, request: Request, update: frontend_pb2.RequestUpdate) -> None:
        if update.HasField("progress"):
            messages.apply_progress(request, update.progress)
        if update.HasField("failure"):
            self._fail([request], messages.decode_failure(update.failure))
            return
        if has_token := update.HasField("token") and update.position == len(request.tokens):
            request.tokens.append(decode_sampled(update.token))
        if update.finish_reason:
            request.finish_reason = cast(FinishReason, update.finish_reason)
            self._forget(request)
        if update.finish_reason or has_token:
            request.on_change()

    def _set_cluster(self, cluster: frontend_pb2.ClusterInfo) -> None:
        self._can_serve = cluster.can_serve
        if not cluster.peak_capacity_tokens:
            return
        if self._lost_at_s and cluster.model_digest != self.info.model_digest:
            self._fail(list(self._ids), Unavailable("The workers now run another model."))
        self.info = ClusterInfo._make(getattr(cluster, name) for name in ClusterInfo._fields)
        if self._lost_at_s and self._link:
            self._lost_at_s = None
            for _, requests in itertools.groupby(self._ids, key=lambda each: self._ids[each][1]):
                self._resubmit(self._link, list(requests))

    def _resubmit(self, link: _Link, requests: list[Request]) -> None:
        """Send what is left of one call. A paused request is paused again by its next token."""

        def check(answer: frontend_pb2.Answer) -> None:
            # If this scheduler has died too, the requests wait for the next.
            if answer.HasField("failure") and not self._lost_at_s:
                self._fail(requests, messages.decode_failure(answer.failure))

        submission = Submission(requests[0].tenant, requests, is_admitted=True)
        message = messages.encode_submission(submission, [self._ids[each][0] for each in requests])
        self._answers[command_id := next(self._new_ids)] = check
        link.send(command_id, submit=message)
