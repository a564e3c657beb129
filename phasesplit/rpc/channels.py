"""The gRPC settings of every channel and server."""

import errno
import ipaddress
import os
import socket
from collections.abc import Sequence

import grpc

from phasesplit.core.errors import StartupError
from phasesplit.rpc.credentials import WORKER_TLS_NAME, Identity, WorkerAccess

DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
MAX_REQUEST_BYTES = 16 << 20
WINDOW_BYTES = 4 << 20
"""The most that a worker sends on one stream ahead of its reader: HTTP/2's flow-control window."""
_MAX_BURST_CALLS = 50_000

ChannelOptions = list[tuple[str, int]]

_KEEPALIVE: ChannelOptions = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL_OPTIONS: ChannelOptions = [
    *_KEEPALIVE,
    # Otherwise channels to one address share a connection, and KV would hold up tokens.
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy that is set for downloads cannot reach loopback or a cluster's own addresses.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", -1),
]

_WORKER_CHANNEL_OPTIONS: ChannelOptions = [
    *CHANNEL_OPTIONS,
    # By default gRPC grows the window with the measured bandwidth, so a paused receiver could be
    # left holding most of a prompt's KV in its buffers.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
]

_KV_CHANNEL_OPTIONS: ChannelOptions = [
    *_WORKER_CHANNEL_OPTIONS,
    # By default, a KV frame would be cut into HTTP/2 frames of 16 KiB.
    ("grpc.http2.max_frame_size", WINDOW_BYTES),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_port_free(host: str, port: int, flag: str = "--port") -> None:
    """Fail before a slow start-up rather than after it, and with the system's own reason."""
    listen(host, port, flag).close()


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # With both stacks, "::" accepts IPv4 too, as it does for gRPC.
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = f"the port is in use. Stop what is using it, or choose another with {flag}"
        else:
            advice = f"{str(error.strerror).partition(' (')[0]}. Check --host and {flag}"
        raise StartupError(f"Cannot listen on {join_address(host, port)}: {advice}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def uses_proxy(address: str) -> bool:
    """Whether a client goes through `grpc_proxy`. gRPC itself applies `no_grpc_proxy`.

    Left to itself, gRPC would also use `https_proxy` and `http_proxy`, even for loopback.
    """
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]")
    return bool(os.environ.get("grpc_proxy")) and not is_loopback(host)  # noqa: SIM112


def open_worker_channel(address: str, access: WorkerAccess) -> grpc.aio.Channel:
    if access.authority is None:
        return grpc.aio.insecure_channel(address, _WORKER_CHANNEL_OPTIONS)
    return grpc.aio.secure_channel(address, *_worker_tls(access.authority, _WORKER_CHANNEL_OPTIONS))


def open_kv_channel(address: str, access: WorkerAccess) -> grpc.Channel:
    """A blocking channel, for a thread that receives KV."""
    if access.authority is None:
        return grpc.insecure_channel(address, _KV_CHANNEL_OPTIONS)
    return grpc.secure_channel(address, *_worker_tls(access.authority, _KV_CHANNEL_OPTIONS))


def _worker_tls(
    authority: bytes, options: ChannelOptions
) -> tuple[grpc.ChannelCredentials, Sequence[tuple[str, int | str]]]:
    """The credentials and options of a channel that checks a worker's certificate."""
    name = ("grpc.ssl_target_name_override", WORKER_TLS_NAME)
    return grpc.ssl_channel_credentials(authority), [*options, name]


def open_server(
    host: str,
    port: int,
    interceptors: Sequence[grpc.aio.ServerInterceptor],
    identity: Identity | None,
    max_message_bytes: int = -1,
    shares_port: bool = False,
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is bound but not started, and its port."""
    options = [
        *_KEEPALIVE,
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # By default, a second server would share a used port without any error.
        ("grpc.so_reuseport", int(shares_port)),
        ("grpc.max_receive_message_length", max_message_bytes),
        # Past 1,000 calls in one burst, gRPC would cancel some before we could answer or refuse.
        ("grpc.server.max_pending_requests", _MAX_BURST_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_BURST_CALLS),
    ]
    server = grpc.aio.server(options=options, interceptors=interceptors)
    address = join_address(host, port)
    try:
        if identity is None:
            return server, server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(identity.key, identity.certificate)])
        return server, server.add_secure_port(address, credentials)
    except RuntimeError:
        check_port_free(host, port)
        raise StartupError(f"Cannot listen on {address}. Choose another --port.") from None
