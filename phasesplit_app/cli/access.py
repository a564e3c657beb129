"""The flags for API keys, TLS and the tracing of calls.

Secrets come from files or environment variables, never from a flag's value, because any process on
the machine can read a command line.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from phasesplit import Client
from phasesplit.client.connection import Connection
from phasesplit.core.errors import StartupError
from phasesplit.rpc.channels import DEFAULT_ADDRESS, is_loopback
from phasesplit.rpc.credentials import (
    ADMIN_KEY_VARIABLE,
    API_KEY_VARIABLE,
    CLUSTER_SECRET_VARIABLE,
    WORKER_TLS_NAME,
    CallerAccess,
    WorkerAccess,
    check_admin_keys,
    read_authority,
    read_identity,
    read_keys,
    read_keys_with_settings,
)
from phasesplit_app.cli.groups import Group
from router.tracing.settings import read_trace_export

_access = partial(Option, rich_help_panel="Access", show_default=False)

AllowNoKey = Annotated[
    bool, _access("--allow-no-key", help="Allow a non-loopback --host without a key.")
]
_ApiKeyFile = Annotated[
    Path | None, _access(help=f"A file of API keys. Or set {API_KEY_VARIABLE}.")
]
_AdminKeyFile = Annotated[
    Path | None, _access(help=f"A file with the admin key. Or set {ADMIN_KEY_VARIABLE}.")
]
_SecretFile = Annotated[
    Path | None, _access(help=f"A file with the cluster secret. Or set {CLUSTER_SECRET_VARIABLE}.")
]
_WorkerCa = Annotated[Path | None, _access(help="The CA that signed the workers' certificate.")]
_TracesEndpoint = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="Send a trace of each call to this OpenTelemetry collector.",
        rich_help_panel="Router",
        show_default=False,
    ),
]
_Address = Annotated[str, Option(metavar="HOST:PORT", help="The server's gRPC address.")]
_Tls = Annotated[bool, _access("--tls", help="Use TLS, and trust the public CAs.")]
_TlsCa = Annotated[Path | None, _access(help="Use TLS, and trust the CA in this PEM file.")]


def require_key(host: str, has_key: bool, variable: str, allow_no_key: bool) -> None:
    """Refuse to listen on a non-loopback address without a key, unless --allow-no-key is set."""
    if not (has_key or allow_no_key or is_loopback(host)):
        raise StartupError(
            f"Listening on {host} without a key would let anyone on the network send requests. "
            f"Set {variable}, or pass --allow-no-key to accept that."
        )


def _api_access(
    api_key_file: _ApiKeyFile = None,
    admin_key_file: _AdminKeyFile = None,
    tls_cert: Annotated[Path | None, _access(help="The router's certificate, in PEM.")] = None,
    tls_key: Annotated[Path | None, _access(help="The private key of --tls-cert.")] = None,
    otlp_traces_endpoint: _TracesEndpoint = None,
) -> CallerAccess:
    """The keys and the certificate that protect the router's APIs, and where calls are traced."""
    api_keys = read_keys_with_settings(API_KEY_VARIABLE, api_key_file)
    access = CallerAccess(
        tuple(api_keys),
        read_keys(ADMIN_KEY_VARIABLE, admin_key_file),
        read_identity(tls_cert, tls_key, "--tls"),
        api_keys,
        api_key_file,
        admin_key_file,
        read_trace_export(otlp_traces_endpoint),
    )
    check_admin_keys(access)
    return access


def _router_to_worker_access(
    cluster_secret_file: _SecretFile = None, worker_tls_ca: _WorkerCa = None
) -> WorkerAccess:
    """What the router needs in order to connect to workers."""
    authority = read_authority(worker_tls_ca) if worker_tls_ca else None
    return WorkerAccess(read_keys(CLUSTER_SECRET_VARIABLE, cluster_secret_file), None, authority)


def _worker_server_access(
    cluster_secret_file: _SecretFile = None,
    worker_tls_cert: Annotated[
        Path | None, _access(help=f"The workers' certificate, for the name {WORKER_TLS_NAME}.")
    ] = None,
    worker_tls_key: Annotated[Path | None, _access(help="That certificate's private key.")] = None,
    worker_tls_ca: _WorkerCa = None,
) -> WorkerAccess:
    """What a worker needs in order to accept connections, and to fetch KV from other workers."""
    identity = read_identity(worker_tls_cert, worker_tls_key, "--worker-tls")
    if worker_tls_ca and not identity:
        raise StartupError("--worker-tls-ca needs --worker-tls-cert and --worker-tls-key.")
    # A self-signed certificate is its own authority.
    calling = _router_to_worker_access(cluster_secret_file, worker_tls_ca or worker_tls_cert)
    return WorkerAccess(calling.secrets, identity, calling.authority)


def _api_client(
    address: _Address = DEFAULT_ADDRESS,
    api_key_file: _ApiKeyFile = None,
    tls: _Tls = False,
    tls_ca: _TlsCa = None,
) -> Client:
    api_key = read_keys(API_KEY_VARIABLE, api_key_file)[0] if api_key_file else None
    return Client(address, api_key=api_key, tls=tls_ca or tls)


def _status_client(
    address: _Address = DEFAULT_ADDRESS,
    api_key_file: _ApiKeyFile = None,
    admin_key_file: _AdminKeyFile = None,
    tls: _Tls = False,
    tls_ca: _TlsCa = None,
) -> Client:
    """A client for `status`, which accepts either the admin key or an API key."""
    admin_keys = () if api_key_file else read_keys(ADMIN_KEY_VARIABLE, admin_key_file)
    if admin_keys:
        return Client(address, api_key=admin_keys[0], tls=tls_ca or tls)
    return _api_client(address, api_key_file, tls, tls_ca)


def _admin_connection(
    address: _Address = DEFAULT_ADDRESS,
    admin_key_file: _AdminKeyFile = None,
    tls: _Tls = False,
    tls_ca: _TlsCa = None,
) -> Connection:
    keys = read_keys(ADMIN_KEY_VARIABLE, admin_key_file)
    return Connection(address, keys[0] if keys else "", tls_ca or tls)


ApiAccess = Annotated[CallerAccess, Group(_api_access)]
RouterToWorkerAccess = Annotated[WorkerAccess, Group(_router_to_worker_access)]
WorkerServerAccess = Annotated[WorkerAccess, Group(_worker_server_access)]
ApiClient = Annotated[Client, Group(_api_client)]
StatusClient = Annotated[Client, Group(_status_client)]
AdminConnection = Annotated[Connection, Group(_admin_connection)]
