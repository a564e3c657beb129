"""Fetches KV through shared memory on one host, and sockets between hosts, or else over gRPC."""

import asyncio
import contextlib
import hmac
import logging
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator

import grpc

from phasesplit.core.errors import StartupError
from phasesplit.kv_transfer.direct.connections import (
    Connection,
    NewBuffer,
    SharedMemoryConnection,
    SocketConnection,
    receive,
)
from phasesplit.kv_transfer.direct.listener import HANDSHAKE_TIMEOUT_S, TOKEN_BYTES, DirectListener
from phasesplit.kv_transfer.frames import TransferError
from phasesplit.kv_transfer.grpc_transport import KV_SERVICE, GrpcTransport
from phasesplit.kv_transfer.pool import ConnectionPool
from phasesplit.kv_transfer.transport import FrameReader, KvRequest, KvSource
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WORKER_TLS_NAME, WorkerAccess
from phasesplit.v1.worker_pb2 import DirectOffer

OPEN_METHOD = "OpenDirect"
RETRY_DIRECT_AFTER_S = 60.0

_log = logging.getLogger(__name__)


class _NoDirectConnection(Exception):
    """The sender answers over gRPC, but cannot be reached directly."""


class DirectTransport:
    def __init__(
        self, server: grpc.aio.Server, host: str, access: WorkerAccess, new_buffer: NewBuffer
    ) -> None:
        if not hasattr(os, "memfd_create"):
            raise StartupError("--kv-transport direct needs Linux. Use --kv-transport grpc.")
        self._server, self._host, self._access, self._new_buffer = server, host, access, new_buffer
        self._grpc = GrpcTransport(server, access)
        self._pool: ConnectionPool[Connection] = ConnectionPool()
        self._fallbacks: dict[str, tuple[str, float]] = {}
        """By address: why it cannot be reached directly, and when to try again."""
        self._tls = _client_context(access.authority) if access.authority else None

    def serve(self, source: KvSource) -> None:
        async def answer(request: bytes, context: object) -> bytes:
            return self._listener.offer().SerializeToString()

        self._grpc.serve(source)
        self._listener = DirectListener(self._host, self._access.identity, source, self._new_buffer)
        methods = {OPEN_METHOD: grpc.unary_unary_rpc_method_handler(answer)}  # type: ignore[var-annotated]
        handler = grpc.method_handlers_generic_handler(KV_SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])

    @contextlib.asynccontextmanager
    async def fetch(self, address: str, request: KvRequest) -> AsyncIterator[FrameReader]:
        try:
            connection = await self._connection_to(address)
        except _NoDirectConnection as reason:
            async with self._grpc.fetch(address, request) as reader:
                reader.transport += f" (fallback: {reason})"
                yield reader
            return
        try:
            connection.send_request(request)
            yield connection
        except BaseException:
            connection.close()
            raise
        connection.end_transfer()
        self._pool.put(address, connection)

    async def close(self) -> None:
        self._listener.close()
        self._pool.close()
        await self._grpc.close()

    async def _connection_to(self, address: str) -> Connection:
        while connection := self._pool.take(address):
            if connection.is_reusable():
                return connection
            connection.close()
        reason, retry_at_s = self._fallbacks.get(address, ("", 0.0))
        if time.monotonic() < retry_at_s:
            raise _NoDirectConnection(reason)
        try:
            offer = await self._ask_for_offer(address)
            connection = await asyncio.to_thread(self._connect, address, offer)
        except _NoDirectConnection as error:
            if address not in self._fallbacks:
                _log.warning(
                    "Fetching KV from %s over gRPC instead of directly: %s", address, error
                )
            self._fallbacks[address] = str(error), time.monotonic() + RETRY_DIRECT_AFTER_S
            raise
        self._fallbacks.pop(address, None)
        return connection

    async def _ask_for_offer(self, address: str) -> DirectOffer:
        async with open_worker_channel(address, self._access) as channel:
            method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            method = channel.unary_unary(f"/{KV_SERVICE}/{OPEN_METHOD}")
            try:
                answer = await method(b"", metadata=self._access.metadata, wait_for_ready=True)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise _NoDirectConnection("the sender has no --kv-transport direct") from None
                raise TransferError(error.details()) from None
        return DirectOffer.FromString(answer)

    def _connect(self, address: str, offer: DirectOffer) -> Connection:
        # This fails, without using up the offer, unless the sender is on this host.
        with contextlib.suppress(OSError):
            return connect_shared_memory(offer)
        try:
            return self._connect_socket(address.rpartition(":")[0].strip("[]"), offer)
        except (OSError, TransferError) as error:
            raise _NoDirectConnection(f"cannot connect to port {offer.port}: {error}") from None

    def _connect_socket(self, host: str, offer: DirectOffer) -> Connection:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(
                socket.create_connection((host, offer.port), HANDSHAKE_TIMEOUT_S)
            )
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_hostname=WORKER_TLS_NAME)
                on_failure.enter_context(sock)
            sock.sendall(offer.receiver_token)
            _check_token(receive(sock, TOKEN_BYTES), offer)
            on_failure.pop_all()
        return SocketConnection(sock, self._new_buffer)


def connect_shared_memory(offer: DirectOffer) -> Connection:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(HANDSHAKE_TIMEOUT_S)
        sock.connect(f"\0{offer.local_name}")
        sock.sendall(offer.receiver_token)
        token, fds, *_ = socket.recv_fds(sock, TOKEN_BYTES, maxfds=1)
        try:
            _check_token(token if fds else b"", offer)
            return SharedMemoryConnection(sock.dup(), fds[0], is_sender=False)
        finally:
            for fd in fds:
                os.close(fd)


def _check_token(token: bytes, offer: DirectOffer) -> None:
    if not hmac.compare_digest(token, offer.sender_token):
        raise ConnectionError("the answer did not come from the sender")


def _client_context(authority: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    return context
