"""Moves KV frames over a gRPC stream, as raw bytes. Protobuf would copy each frame twice."""

import asyncio
import contextlib
import ctypes
from collections.abc import AsyncIterator, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from phasesplit.kv_transfer.frames import TransferError
from phasesplit.kv_transfer.pool import ConnectionPool
from phasesplit.kv_transfer.transport import KvNotHeld, KvRequest, KvSource, RegionOutOfRange
from phasesplit.rpc.channels import open_kv_channel
from phasesplit.rpc.credentials import WorkerAccess

KV_SERVICE, KV_METHOD = "phasesplit.v1.KvSource", "FetchKv"
_STATUS_CODES = {
    KvNotHeld: grpc.StatusCode.NOT_FOUND,
    RegionOutOfRange: grpc.StatusCode.OUT_OF_RANGE,
}

_Context = grpc.aio.ServicerContext[bytes, bytes]


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# gRPC sends only `bytes`. CPython lets their creator fill them in, which saves copying each frame.
_new_bytes = _python_api(
    "PyBytes_FromStringAndSize", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t
)
_address_of = _python_api("PyBytes_AsString", ctypes.c_void_p, ctypes.py_object)
_view_of = _python_api(
    "PyMemoryView_FromMemory", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)
_WRITABLE = 0x200  # PyBUF_WRITE


class _Writer:
    """Passes frames from a transfer's thread to the event loop, which writes them.

    The next frame is gathered while one is being written.
    """

    def __init__(self, context: _Context) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._may_send: SimpleQueue[bool] = SimpleQueue()
        self._may_send.put(True)
        self._frame = b""

    def reserve(self, size_bytes: int) -> memoryview:
        self._frame = _new_bytes(None, size_bytes)
        view: memoryview = _view_of(_address_of(self._frame), size_bytes, _WRITABLE)
        return view

    def send(self) -> None:
        if not self._may_send.get():
            raise TransferError("the receiver has left")
        self._loop.call_soon_threadsafe(self._frames.put_nowait, self._frame)

    def abort(self) -> None:
        self._may_send.put(False)

    def finish(self) -> None:
        self._frames.put_nowait(None)

    async def write_frames(self) -> None:
        # Writing to a receiver that has just cancelled fails. That is no fault.
        with contextlib.suppress(grpc.aio.BaseError):
            while (frame := await self._frames.get()) is not None:
                await self._context.write(frame)
                self._may_send.put(True)
        self.abort()


class _Reader:
    def __init__(self, call: Any) -> None:
        self.transport = "grpc"
        self._call = call

    def read(self) -> bytes:
        try:
            frame: bytes = next(self._call)
        except StopIteration:
            raise TransferError("the stream ended before its first token") from None
        except grpc.RpcError as error:
            raise TransferError(error.details()) from None
        return frame

    def abort(self) -> None:
        self._call.cancel()


class GrpcTransport:
    def __init__(self, server: grpc.aio.Server, access: WorkerAccess) -> None:
        self._server = server
        self._access = access
        self._pool: ConnectionPool[grpc.Channel] = ConnectionPool()
        self._in_use: dict[str, tuple[grpc.Channel, int]] = {}
        """The channels that are out of the pool, each with its number of fetches."""

    def serve(self, source: KvSource) -> None:
        async def answer(data: bytes, context: _Context) -> None:
            writer = _Writer(context)
            writing = asyncio.create_task(writer.write_frames())
            try:
                try:
                    await source(KvRequest.decode(data), writer)
                except TransferError as error:
                    context.set_code(_STATUS_CODES.get(type(error), grpc.StatusCode.ABORTED))
                    context.set_details(str(error))
                # Also after an error: gRPC cannot send the status during its first write, and the
                # receiver would then wait until it saw a stall.
                writer.finish()
                await writing
            finally:
                writing.cancel()

        methods = {KV_METHOD: grpc.unary_stream_rpc_method_handler(answer)}  # type: ignore[var-annotated]
        handler = grpc.method_handlers_generic_handler(KV_SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])

    @contextlib.asynccontextmanager
    async def fetch(self, address: str, request: KvRequest) -> AsyncIterator[_Reader]:
        stripe = request.regions[0].layers.start
        with self._shared_channel(address, key=f"{address} {stripe}") as channel:
            method: Any = channel.unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")
            call = method(request.encode(), metadata=self._access.metadata, wait_for_ready=True)
            try:
                yield _Reader(call)
            finally:
                call.cancel()

    @contextlib.contextmanager
    def _shared_channel(self, address: str, key: str) -> Iterator[grpc.Channel]:
        """Each stripe has one connection for all transfers. One each would be slow in a burst."""
        channel, fetches = self._in_use.get(key) or (self._pool.take(key), 0)
        channel = channel or open_kv_channel(address, self._access)
        self._in_use[key] = channel, fetches + 1
        try:
            yield channel
        finally:
            if fetches := self._in_use.pop(key)[1] - 1:
                self._in_use[key] = channel, fetches
            else:
                self._pool.put(key, channel)

    async def close(self) -> None:
        self._pool.close()
