"""The link to one worker: a long-lived gRPC stream that carries commands and reports.

It reconnects after a failure, and tells the dispatcher when the worker joins, reports and leaves.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phasesplit.core.events import Command, Images, Job
from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.core.step_cost import StepCostModel
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.rpc.link_commands import CommandEncoder, LinkCommand
from phasesplit.rpc.protocol_version import LINK_METADATA, PROTOCOL_VERSION, version_mismatch
from phasesplit.rpc.worker_messages import decode_cache_rules, decode_packed_tokens, decode_report
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.worker_state import WorkerState
from router.workers.image_uploader import ImageUploader
from router.workers.spec import State, WorkerSpec

HEARTBEAT_TIMEOUT_S = 4.0
_CHECK_EVERY_S = _RETRY_AFTER_S = 0.25
_MESSAGE_TOKENS = 65_536
"""A message takes no more commands after this many tokens, since encoding blocks the event loop."""
_REFUSALS = {
    grpc.StatusCode.UNIMPLEMENTED: "it is not a phasesplit worker",
    grpc.StatusCode.UNAUTHENTICATED: "it has another cluster secret",
    grpc.StatusCode.ABORTED: "another router took it over",
    grpc.StatusCode.FAILED_PRECONDITION: None,  # The worker's message has both protocol versions.
}

_log = logging.getLogger(__name__)

Call = grpc.aio.StreamStreamCall[worker_pb2.Commands, worker_pb2.WorkerMessage]


class WorkerConnection:
    def __init__(
        self,
        spec: WorkerSpec,
        dispatcher: Dispatcher,
        access: WorkerAccess,
        incompatibility: Callable[[worker_pb2.Hello], str],
    ) -> None:
        self.spec = spec
        self.hello = worker_pb2.Hello()
        self.worker: WorkerState | None = None
        """The dispatcher's view of the worker. None while it is not connected."""
        self.empty_at_s = 0.0 if spec.drained else None
        """While it drains: when its remaining requests are moved to other workers."""
        self._outbox: asyncio.Queue[LinkCommand] = asyncio.Queue()
        self._image_uploader = ImageUploader(spec.address, access, dispatcher)
        self._dispatcher = dispatcher
        self._access = access
        self._incompatibility = incompatibility
        self.fingerprint: Fingerprint = {}
        """What the worker runs, even if it was refused. Empty until it has answered."""
        self._refused = self._was_taken_over = self._is_stopping = False
        self._silent_s = 0.0
        self._last_error = ""
        self._must_reconnect = asyncio.Event()
        self._task = asyncio.create_task(self._reconnect_loop())

    @property
    def state(self) -> State:
        if self.worker and self.worker.draining:
            return "draining" if self._dispatcher.uses(self.worker) else "drained"
        if self.worker:
            return "ready"
        if self.spec.failed:
            return "failed"
        if not self.spec.address:
            return "starting"
        return "refused" if self._refused else "connecting"

    @property
    def is_leaving(self) -> bool:
        """Whether the launcher is removing the worker, or the worker itself has had SIGTERM."""
        return self.spec.leaving or self._is_stopping

    @property
    def detail(self) -> str:
        return "" if self.worker else self.spec.detail or self._last_error

    def send(self, command: Command) -> None:
        if isinstance(command, Images):
            self._image_uploader.send(command)
        else:
            self._outbox.put_nowait(command)

    def drain(self, empty_at_s: float | None) -> None:
        """Start draining or, with None, return the worker to service."""
        self.empty_at_s = empty_at_s
        if self.worker:
            self._dispatcher.set_draining(self.worker, empty_at_s is not None)

    def reconnect(self) -> None:
        """Close the link, so that the worker is checked again."""
        if self.worker:
            self._dispatcher.set_draining(self.worker, True)  # It gets no request meanwhile.
            self._must_reconnect.set()

    def raise_if_failed(self) -> None:
        """Raise the exception that ended the reconnect loop, if any. Only a bug causes one."""
        if self._task.done() and not self._task.cancelled():
            self._task.result()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._image_uploader.close()

    async def _reconnect_loop(self) -> None:
        if not self.spec.address:
            return
        async with open_worker_channel(self.spec.address, self._access) as channel:
            open_call = worker_pb2_grpc.WorkerStub(channel).Link
            metadata = (*self._access.metadata, *LINK_METADATA)
            # gRPC swallows a cancellation that comes just as a call fails to connect.
            while not self._task.cancelling():
                call: Call = open_call(metadata=metadata)  # type: ignore[call-arg,assignment]
                try:
                    await self._run_link(call, channel)
                except grpc.aio.AioRpcError as error:
                    reason = _REFUSALS.get(error.code()) or error.details() or ""
                    self._record_error(reason, refused=error.code() in _REFUSALS)
                    self._was_taken_over |= error.code() == grpc.StatusCode.ABORTED
                except Exception:
                    _log.exception("The link to %s failed", self.spec.name)
                finally:
                    call.cancel()
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _run_link(self, call: Call, channel: grpc.aio.Channel) -> None:
        messages = aiter(call)
        if (first := await anext(messages, None)) is None:
            return
        if mismatch := version_mismatch(PROTOCOL_VERSION, first.hello.protocol_version):
            self._record_error(mismatch, refused=True)
            return
        if self._was_taken_over and first.hello.has_router:
            return  # Wait for the other router to leave, or the two would take turns for ever.
        self._was_taken_over, self.fingerprint = False, dict(first.hello.fingerprint)
        if mismatch := self._incompatibility(first.hello):
            self._record_error(mismatch, refused=True)
            return
        if self.hello.incarnation not in (0, first.hello.incarnation):
            self.empty_at_s = None  # A restarted worker is no longer draining.
        self.hello, self._last_error, self._refused = first.hello, "", False
        self._outbox = asyncio.Queue()
        name, sizes = self.spec.name, (self.hello.total_blocks, self.hello.max_sequences)
        cost_model = StepCostModel(*self.hello.warm_up_cost_model)
        rules = decode_cache_rules(self.hello.cache_rules)
        self.worker = WorkerState(
            name,
            self.spec.role,
            self.spec.address,
            *sizes,
            cost_model,
            self.hello.step_tokens,
            rules,
        )
        self.worker.borrowable_cores_ratio = self.hello.borrowable_cores_ratio
        self.worker.follower_ports = tuple(self.hello.follower_ports)
        self.worker.draining = self.empty_at_s is not None
        watches = (self._watch_heartbeat(), self._wait_for_graceful_stop(channel, self.worker))
        loops = (self._write(call), self._read(messages), *watches)
        self._must_reconnect.clear()
        tasks = [asyncio.create_task(loop) for loop in (*loops, self._must_reconnect.wait())]
        try:
            self._dispatcher.worker_joined(self.worker)
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            self.worker = None
            if self._is_stopping:  # The next process at this address is not draining.
                self._is_stopping, self.empty_at_s = False, None
            self._dispatcher.worker_left(name)

    async def _read(self, messages: AsyncIterator[worker_pb2.WorkerMessage]) -> None:
        async for message in messages:
            self._silent_s, report = 0, message.report
            tokens = decode_packed_tokens(report)
            self._dispatcher.worker_reported(self.spec.name, decode_report(report), tokens)

    async def _watch_heartbeat(self) -> None:
        # Count checks instead of reading the clock. Otherwise a router that had been suspended
        # would wake up and declare every worker dead.
        self._silent_s = 0
        while self._silent_s < HEARTBEAT_TIMEOUT_S:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._silent_s += _CHECK_EVERY_S
        self._record_error(f"it has been silent for {HEARTBEAT_TIMEOUT_S:g} s", refused=False)

    async def _wait_for_graceful_stop(self, channel: grpc.aio.Channel, worker: WorkerState) -> None:
        """Return once the worker has had SIGTERM and is not needed. It exits when the link closes.

        The registry drains it meanwhile, if the others can serve without it. Otherwise it keeps
        getting requests until there is a moment with none.
        """
        statuses = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        try:
            async for each in statuses:
                if each.status == health_pb2.HealthCheckResponse.NOT_SERVING:
                    self._is_stopping = True
                    break
        except grpc.aio.AioRpcError:
            pass  # The link's reader gets the same failure, with its cause.
        finally:
            statuses.cancel()
        if not self._is_stopping:
            await asyncio.Future()
        _log.info("%s is stopping", self.spec.name)
        while self._dispatcher.uses(worker) or (self._dispatcher.queue and not worker.draining):
            await asyncio.sleep(_CHECK_EVERY_S)

    async def _write(self, call: Call) -> None:
        encoder = CommandEncoder()
        try:
            await call.write(worker_pb2.Commands())  # The first message claims the worker.
            while True:
                await call.write(encoder.encode(await self._next_commands()))
        except (grpc.RpcError, asyncio.InvalidStateError):
            await asyncio.Future()  # The reader gets the same failure, with its cause.

    async def _next_commands(self) -> list[LinkCommand]:
        commands: list[LinkCommand] = []
        tokens = 0
        while not commands or (tokens < _MESSAGE_TOKENS and not self._outbox.empty()):
            commands.append(command := await self._outbox.get())
            if isinstance(command, Job):
                tokens += len(command.prompt_ids) + len(command.generated_ids)
        return commands

    def _record_error(self, error: str, refused: bool) -> None:
        if error != self._last_error and not self.spec.leaving:
            _log.warning("Cannot use %s at %s: %s", self.spec.name, self.spec.address, error)
        self._last_error, self._refused = error, refused
