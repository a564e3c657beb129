"""The sender's side of the direct transport: accepts connections, and serves their requests.

A receiver first calls `OpenDirect` over gRPC, which checks the cluster secret. The answer has two
random tokens, good for one connection: the receiver presents one, and the sender answers with the
other. So the secret itself never crosses a direct connection.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import ssl
import threading
import time
from concurrent.futures import CancelledError

from phasesplit.kv_transfer.direct.connections import (
    RING_BYTES,
    Connection,
    NewBuffer,
    SharedMemoryConnection,
    SocketConnection,
    receive,
)
from phasesplit.kv_transfer.frames import TransferError
from phasesplit.kv_transfer.transport import KvSource
from phasesplit.rpc.channels import listen
from phasesplit.rpc.credentials import Identity
from phasesplit.v1.worker_pb2 import DirectOffer

TOKEN_BYTES = 32
HANDSHAKE_TIMEOUT_S = 2.0
_OFFER_LIFETIME_S = 30.0
_MAX_HANDSHAKES = 256
"""Past this many unauthenticated connections, new ones are closed at once."""
_KEEPALIVE_IDLE_S = 60
_ACCEPT_RETRY_S = 1.0

_log = logging.getLogger(__name__)


class DirectListener:
    def __init__(
        self, host: str, identity: Identity | None, source: KvSource, new_buffer: NewBuffer
    ) -> None:
        self._source, self._new_buffer = source, new_buffer
        self._tls = _server_context(identity) if identity else None
        self._loop = asyncio.get_running_loop()
        self._tcp = listen(host, 0, "--kv-transport")
        # An abstract Unix socket has no file, and can be reached only from the same host.
        self._local_name = f"phasesplit-kv-{secrets.token_hex(16)}"
        self._local = socket.create_server(f"\0{self._local_name}", family=socket.AF_UNIX)
        self._offers: dict[bytes, tuple[bytes, float]] = {}
        """By the receiver's token: the sender's, and when the offer expires."""
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        self._connections: set[Connection] = set()
        for listener in (self._tcp, self._local):
            listener.setblocking(False)
            self._start_accepting(listener)

    def offer(self) -> DirectOffer:
        now_s = time.monotonic()
        for token, (_, expiry_s) in list(self._offers.items()):
            if expiry_s < now_s:
                self._offers.pop(token, None)
        receiver_token, sender_token = (secrets.token_bytes(TOKEN_BYTES) for _ in range(2))
        self._offers[receiver_token] = sender_token, now_s + _OFFER_LIFETIME_S
        return DirectOffer(
            port=self._tcp.getsockname()[1],
            local_name=self._local_name,
            receiver_token=receiver_token,
            sender_token=sender_token,
        )

    def close(self) -> None:
        for listener in (self._tcp, self._local):
            self._loop.remove_reader(listener)
            listener.close()
        self._offers.clear()
        for connection in list(self._connections):
            connection.abort()

    def _start_accepting(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            # Out of file descriptors. The listener stays readable, so the loop would spin.
            _log.warning("Cannot accept a direct KV connection: %s", error)
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_RETRY_S, self._start_accepting, listener)
            return
        if self._offers and self._handshakes.acquire(blocking=False):
            threading.Thread(target=self._serve, args=[sock], name="kv-direct", daemon=True).start()
        else:
            sock.close()

    def _serve(self, sock: socket.socket) -> None:
        try:
            connection = self._handshake(sock)
        except (OSError, TransferError):
            sock.close()
            return
        finally:
            self._handshakes.release()
        self._connections.add(connection)
        try:
            while True:
                sending = self._source(connection.read_request(), connection)
                asyncio.run_coroutine_threadsafe(sending, self._loop).result()
                connection.end_transfer()
        except TransferError as error:
            with contextlib.suppress(TransferError):
                connection.send_error(str(error))
        except CancelledError:
            pass  # The worker is stopping.
        except Exception:
            _log.exception("Sending KV failed")
        finally:
            self._connections.discard(connection)
            connection.close()

    def _handshake(self, sock: socket.socket) -> Connection:
        sock.settimeout(HANDSHAKE_TIMEOUT_S)
        is_local = sock.family == socket.AF_UNIX
        if self._tls and not is_local:
            sock = self._tls.wrap_socket(sock, server_side=True)
        sender_token, expiry_s = self._offers.pop(receive(sock, TOKEN_BYTES), (b"", 0))
        if time.monotonic() > expiry_s:
            sock.close()
            raise TransferError("the token is unknown")
        if not is_local:
            # Otherwise a receiver whose host has died would keep this thread for ever.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
            sock.sendall(sender_token)
            return SocketConnection(sock, self._new_buffer)
        # The ring has no name, so only these two processes can map it, and it ends with them.
        with os.fdopen(os.memfd_create("phasesplit-kv"), "wb") as ring:
            ring.truncate(RING_BYTES)
            socket.send_fds(sock, [sender_token], [ring.fileno()])
            return SharedMemoryConnection(sock, ring.fileno(), is_sender=True)


def _server_context(identity: Identity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` loads a key only from a file. This one exists only in memory.
    with os.fdopen(os.memfd_create("phasesplit-identity"), "wb", buffering=0) as file:
        file.write(identity.certificate + b"\n" + identity.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
