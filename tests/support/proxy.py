"""Stands in front of a prefill worker, and lets a test interfere with its KV streams."""

import asyncio

import grpc

from phasesplit.kv_transfer.frames import Kind, decode_frame
from phasesplit.kv_transfer.grpc_transport import KV_METHOD, KV_SERVICE
from phasesplit.rpc.channels import open_server, open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.v1.worker_pb2 import FetchKvRequest
from tests.support.cluster import eventually, run


class KvProxy:
    """`tamper(frame, data, attempt_id)` returns what to send for a ROWS frame, and may await."""

    def __init__(self, cluster, tamper, name="prefill-0"):
        self.peers = set()
        self._tamper = tamper
        port = run(self._start(cluster.workers[name].port))
        cluster.point(name, port)
        eventually(lambda: cluster.state_of(name).state == "ready")

    async def _start(self, worker_port):
        self._channel = open_worker_channel(f"127.0.0.1:{worker_port}", WorkerAccess())
        self._server, port = open_server("127.0.0.1", 0, [], None)
        handlers = grpc.method_handlers_generic_handler
        self._server.add_generic_rpc_handlers(
            [
                handlers(
                    KV_SERVICE, {KV_METHOD: grpc.unary_stream_rpc_method_handler(self._fetch)}
                ),
                handlers(
                    "phasesplit.v1.Worker",
                    {"Link": grpc.stream_stream_rpc_method_handler(self._link)},
                ),
            ]
        )
        await self._server.start()
        return port

    async def _link(self, commands, context):
        call = self._channel.stream_stream("/phasesplit.v1.Worker/Link")(commands)
        try:
            async for message in call:
                await context.write(message)
        finally:
            call.cancel()

    async def _fetch(self, request, context):
        self.peers.add(context.peer())
        attempt_id = FetchKvRequest.FromString(request).attempt_id
        call = self._channel.unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")(request)
        try:
            async for data in call:
                frame = decode_frame(data, attempt_id)
                is_rows = frame.kind == Kind.ROWS
                for sent in await self._tamper(frame, data, attempt_id) if is_rows else [data]:
                    await context.write(sent)
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            call.cancel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run(self._server.stop(None))
        run(self._channel.close())


class Pause:
    """A `tamper` that holds every ROWS frame until `resume` is called."""

    def __init__(self):
        self.held = 0
        self._resumed = asyncio.Event()

    async def __call__(self, frame, data, attempt_id):
        self.held += 1
        await self._resumed.wait()
        return [data]

    def resume(self):
        async def set_event():
            self._resumed.set()

        run(set_event())
