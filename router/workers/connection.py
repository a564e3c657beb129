"""Keeps the link to one worker open, and tells the dispatcher what happens on it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

import grpc

from phasesplit.core.events import Command, Images
from phasesplit.core.step_cost import StepCostModel
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.rpc.worker_messages import LinkCommand, decode_report, encode_commands
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from router.scheduling.cluster_state import WorkerState
from router.scheduling.dispatcher import Dispatcher
from router.workers.image_uploader import ImageUploader
from router.workers.spec import State, WorkerSpec

SILENT_FOR_S = 4.0
_CHECK_EVERY_S = _RETRY_AFTER_S = 0.25
_REFUSALS = {
    grpc.StatusCode.UNIMPLEMENTED: "it is not a phasesplit worker",
    grpc.StatusCode.UNAUTHENTICATED: "it has another cluster secret",
    grpc.StatusCode.ABORTED: "another router took it over",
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
        self.load: WorkerState | None = None
        """Set while it is connected."""
        self.evict_at_s = 0.0 if spec.drained else None
        """Set while it drains."""
        self._outbox: asyncio.Queue[LinkCommand] = asyncio.Queue()
        self._image_uploader = ImageUploader(spec.address, access, dispatcher.active.__contains__)
        self._dispatcher = dispatcher
        self._access = access
        self._incompatibility = incompatibility
        self._refused = False
        self._silent_s = 0.0
        self._trouble = ""
        self._task = asyncio.create_task(self._stay_linked())

    @property
    def state(self) -> State:
        if self.load and self.load.draining:
            return "draining" if self._dispatcher.uses(self.load) else "drained"
        if self.load:
            return "ready"
        if self.spec.failed:
            return "failed"
        if not self.spec.address:
            return "starting"
        return "refused" if self._refused else "connecting"

    @property
    def detail(self) -> str:
        return "" if self.load else self.spec.detail or self._trouble

    def send(self, command: Command) -> None:
        if isinstance(command, Images):
            self._image_uploader.send(command)
        else:
            self._outbox.put_nowait(command)

    def drain(self, evict_at_s: float | None) -> None:
        """None puts it back to work."""
        self.evict_at_s = evict_at_s
        if self.load:
            self._dispatcher.set_draining(self.load, evict_at_s is not None)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._image_uploader.close()

    async def _stay_linked(self) -> None:
        if not self.spec.address:
            return
        async with open_worker_channel(self.spec.address, self._access) as channel:
            open_call = worker_pb2_grpc.WorkerStub(channel).Link
            while True:
                call: Call = open_call(metadata=self._access.metadata)  # type: ignore[call-arg,assignment]
                try:
                    await self._follow(call)
                except grpc.aio.AioRpcError as error:
                    refusal = _REFUSALS.get(error.code())
                    self._note(refusal or error.details() or "", refused=bool(refusal))
                    if error.code() == grpc.StatusCode.ABORTED:
                        return  # Taking it back would have the two routers fight for ever.
                except Exception:
                    _log.exception("The link to %s failed", self.spec.name)
                finally:
                    call.cancel()
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _follow(self, call: Call) -> None:
        messages = aiter(call)
        if (first := await anext(messages, None)) is None:
            return
        if mismatch := self._incompatibility(first.hello):
            self._note(mismatch, refused=True)
            return
        if self.hello.incarnation not in (0, first.hello.incarnation):
            self.evict_at_s = None  # A drain ends with the process that it was meant for.
        self.hello, self._trouble, self._refused = first.hello, "", False
        self._outbox = asyncio.Queue()
        name, sizes = self.spec.name, (self.hello.total_blocks, self.hello.max_sequences)
        cost_model = StepCostModel(*self.hello.warm_up_cost_model)
        self.load = WorkerState(name, self.spec.role, self.spec.address, *sizes, cost_model)
        self.load.borrowable_cores_ratio = self.hello.borrowable_cores_ratio
        self.load.draining = self.evict_at_s is not None
        duties = (self._write(call), self._read(messages), self._listen_for_silence())
        tasks = [asyncio.create_task(duty) for duty in duties]
        self._dispatcher.worker_joined(self.load)
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            self.load = None
            self._dispatcher.worker_left(name)

    async def _read(self, messages: AsyncIterator[worker_pb2.WorkerMessage]) -> None:
        async for message in messages:
            self._silent_s = 0
            self._dispatcher.worker_reported(self.spec.name, decode_report(message.report))

    async def _listen_for_silence(self) -> None:
        # Checks are counted and not timed, or a router that had been frozen would blame them all.
        self._silent_s = 0
        while self._silent_s < SILENT_FOR_S:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._silent_s += _CHECK_EVERY_S
        self._note(f"it has been silent for {SILENT_FOR_S:g} s", refused=False)

    async def _write(self, call: Call) -> None:
        commands: list[LinkCommand] = []  # The first message is empty, and claims the worker.
        try:
            while True:
                await call.write(encode_commands(commands))
                commands = [await self._outbox.get()]
                commands += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
        except (grpc.RpcError, asyncio.InvalidStateError):
            await asyncio.Future()  # The reader meets the same failure, and knows its cause.

    def _note(self, trouble: str, refused: bool) -> None:
        if trouble != self._trouble and not self.spec.leaving:
            _log.warning("Cannot use %s at %s: %s", self.spec.name, self.spec.address, trouble)
        self._trouble, self._refused = trouble, refused
