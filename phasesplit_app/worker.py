"""A worker process: one engine that can both send and fetch KV, and its link to the router.

The link is the long-lived gRPC stream that carries commands and reports. A worker does not know its
role: that is only a label in the router.
"""

import asyncio
import logging
import os
import secrets
import sys
import time

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from decode_worker.service import DecodeService
from phasesplit.core.errors import first_line
from phasesplit.core.host.machine import allow_many_files, tune_for_many_streams
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.settings import EngineSettings, KvTransportChoice
from phasesplit.engine.startup.loading import load_engine
from phasesplit.engine.startup.rank import MakeBackend
from phasesplit.engine.watchdog import EngineHung
from phasesplit.kv_transfer.direct.transport import DirectTransport
from phasesplit.kv_transfer.grpc_transport import GrpcTransport
from phasesplit.kv_transfer.transport import KvTransport
from phasesplit.rpc.auth import AuthInterceptor, KeySet
from phasesplit.rpc.channels import open_server
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.rpc.link_commands import CommandDecoder
from phasesplit.rpc.protocol_version import PROTOCOL_VERSION, version_in, version_mismatch
from phasesplit.rpc.worker_messages import encode_report
from phasesplit.v1 import worker_pb2, worker_pb2_grpc
from prefill_worker.service import PrefillService

# By default a thread may keep the GIL for 5 ms, which is a whole step on a GPU.
GIL_TURN_S = 0.0005
_HEARTBEAT_S = 0.5
_YIELD_AFTER_S = 0.002
"""How long a burst of commands may hold the event loop before steps and reports get a turn."""

_log = logging.getLogger(__name__)

LinkContext = grpc.aio.ServicerContext[worker_pb2.Commands, worker_pb2.WorkerMessage]


def start_engine(
    model: str, settings: EngineSettings, make_backend: MakeBackend | None = None
) -> Engine:
    """Load a worker's engine, with a process for each further rank.

    Those end when the calling thread does.
    """
    return load_engine(model, settings, make_backend, follower_module="phasesplit_app.follower")


def open_kv_server(
    host: str, port: int, access: WorkerAccess, choice: KvTransportChoice, staging: KvStaging
) -> tuple[grpc.aio.Server, int, KvTransport]:
    """Return one rank's gRPC server, which has not started, its port and its KV transport."""
    keys = KeySet(access.secrets, "The cluster secret is missing or wrong.")
    open_to_probes = {f"/{health.SERVICE_NAME}/": None}
    interceptor = AuthInterceptor(keys if access.secrets else None, open_to_probes)
    server, port = open_server(host, port, [interceptor], access.identity)
    if choice is KvTransportChoice.DIRECT:
        return server, port, DirectTransport(server, host, access, staging.new_buffer)
    return server, port, GrpcTransport(server, access)


class Worker:
    def __init__(
        self,
        engine: Engine,
        host: str,
        port: int,
        access: WorkerAccess,
        kv_transport: KvTransportChoice = KvTransportChoice.GRPC,
    ) -> None:
        self.engine = engine
        self._incarnation = secrets.randbits(63)
        self._link_tasks: list[asyncio.Task[None]] = []
        self._server, self.port, self._transport = open_kv_server(
            host, port, access, kv_transport, engine.staging
        )
        serving = (host, port, access, kv_transport, engine.fingerprint)
        self._follower_ports: list[int] = engine.followers.ask("serve", *serving)
        self._transport.serve(PrefillService(engine).send_kv)
        self._decode = DecodeService(engine, self._transport)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)  # type: ignore[arg-type]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    async def run(self) -> None:
        """Serve until cancelled, or until the engine fails."""
        sys.setswitchinterval(GIL_TURN_S)
        try:
            await self._server.start()
            await self.engine.run()
        finally:
            await self._server.stop(None)
            await self._transport.close()
            # Last, because a step that this interrupts ends with wrong values.
            self.engine.followers.close()

    async def run_or_exit(self) -> None:
        """End the process if the engine fails, so that whatever runs it starts a fresh one."""
        tune_for_many_streams()
        allow_many_files()
        try:
            await self.run()
        except Exception as error:
            is_hung = isinstance(error, EngineHung)
            _log.error("The worker is exiting: %s", first_line(error), exc_info=not is_hung)
            os._exit(1)  # An orderly exit would wait for the engine's thread.

    async def finish_requests(self, timeout_s: float) -> None:
        """Report NOT_SERVING, and wait for the router to drain this worker and close the link."""
        await self._health.enter_graceful_shutdown()
        if self._link_tasks:
            await asyncio.wait(self._link_tasks, timeout=timeout_s)

    async def Link(self, commands: object, context: LinkContext) -> None:
        router_version = version_in(context.invocation_metadata() or ())
        if mismatch := version_mismatch(router_version, PROTOCOL_VERSION):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        await context.write(worker_pb2.WorkerMessage(hello=self._hello()))
        # A router that rejects the Hello hangs up, and must not displace the connected router.
        if not await context.read():
            return
        self._close_link()
        self.engine.scheduler.report_again()  # The cache outlives a router.
        tasks = self._link_tasks = [
            asyncio.create_task(self._handle_commands(context)),
            asyncio.create_task(self._report(context)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            replaced = self._link_tasks is not tasks
            if not replaced:
                self._close_link()
        if replaced:
            await context.abort(grpc.StatusCode.ABORTED, "another router took the worker over")
        for task in done:
            task.result()

    async def PutImages(
        self, request: worker_pb2.Images, context: object
    ) -> worker_pb2.ImagesReceived:
        has_all = self.engine.add_images(request.attempt_id, list(request.files))
        return worker_pb2.ImagesReceived(needs_files=not has_all)

    def _close_link(self) -> None:
        for task in self._link_tasks:
            task.cancel()
        self.engine.cancel_all()

    async def _handle_commands(self, context: LinkContext) -> None:
        decoder = CommandDecoder()
        while message := await context.read():
            turn_began_s = time.monotonic()
            for command in map(decoder.decode, message.commands):
                if (sequence := self.engine.apply(command)) and sequence.awaiting_kv:
                    self.engine.start_transfer(sequence, self._decode.fetch_kv(sequence))
                if time.monotonic() - turn_began_s >= _YIELD_AFTER_S:
                    await asyncio.sleep(0)
                    turn_began_s = time.monotonic()

    async def _report(self, context: LinkContext) -> None:
        while True:
            report = encode_report(await self.engine.next_report(_HEARTBEAT_S))
            await context.write(worker_pb2.WorkerMessage(report=report))

    def _hello(self) -> worker_pb2.Hello:
        threads = self.engine.threads
        return worker_pb2.Hello(
            protocol_version=PROTOCOL_VERSION,
            fingerprint=self.engine.fingerprint,
            incarnation=self._incarnation,
            pid=os.getpid(),
            has_router=any(not task.done() for task in self._link_tasks),
            total_blocks=self.engine.scheduler.pool.total_blocks,
            max_sequences=self.engine.scheduler.max_sequences,
            step_tokens=self.engine.scheduler.step_tokens,
            cache_rules=worker_pb2.CacheRules(**self.engine.scheduler.kv.rules._asdict()),
            max_model_len=self.engine.runner.decoder.max_positions,
            warm_up_cost_model=self.engine.warm_up_cost_model,
            borrowable_cores_ratio=threads.maximum() / threads.guaranteed() - 1,
            follower_ports=self._follower_ports,
        )
