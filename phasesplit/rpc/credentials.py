"""Keys and certificates: where they are read from, and what they may look like."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from phasesplit.core.errors import StartupError
from phasesplit.rpc.key_list import KeySettings, checked_key, parse_keys

API_KEY_VARIABLE = "PHASESPLIT_API_KEY"
ADMIN_KEY_VARIABLE = "PHASESPLIT_ADMIN_KEY"
CLUSTER_SECRET_VARIABLE = "PHASESPLIT_CLUSTER_SECRET"
WORKER_TLS_NAME = "phasesplit-worker"
"""The name in every worker's certificate, since workers' addresses are not known in advance."""

_MAX_FILE_BYTES = 1 << 20

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Identity:
    """A server's TLS certificate and private key, in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class TraceExport:
    """Where traces are sent. It travels with the keys, as it may hold a collector's password."""

    otel_variables: Mapping[str, str] = field(repr=False)
    is_required: bool
    """Whether a wrong setting stops the start. A platform may set the variables for all its
    programs, so only the flag makes it so."""


@dataclass(frozen=True)
class CallerAccess:
    """How callers and the router authenticate each other."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    identity: Identity | None = None
    key_settings: Mapping[str, KeySettings] = field(default_factory=dict, repr=False)
    """The name and rate limits of each API key. A key that is left out has none."""
    api_key_file: Path | None = None
    admin_key_file: Path | None = None
    """Where the keys came from. Only the process that the user started can read these again."""
    traces: TraceExport | None = None


@dataclass(frozen=True)
class WorkerAccess:
    """How the router and the workers authenticate each other."""

    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Cluster secrets. Any is accepted and the first is sent, so they can be rotated gradually."""
    identity: Identity | None = None
    authority: bytes | None = None
    """The CA certificate that workers' certificates are checked against. Without it, there is no
    TLS."""

    @property
    def metadata(self) -> Metadata:
        return bearer(self.secrets[0] if self.secrets else None)


def bearer(key: str | None) -> Metadata:
    return (("authorization", f"Bearer {checked_key(key, 'The key')}"),) if key else ()


def read_keys(variable: str, file: Path | None = None) -> tuple[str, ...]:
    """Read keys from the file, or else the variable."""
    return tuple(read_keys_with_settings(variable, file))


def read_keys_with_settings(variable: str, file: Path | None = None) -> dict[str, KeySettings]:
    if file is None and variable not in os.environ:
        return {}
    content = read_file(file) if file else os.fsencode(os.environ[variable])
    allows_settings = variable not in (ADMIN_KEY_VARIABLE, CLUSTER_SECRET_VARIABLE)
    return parse_keys(content, str(file or variable), allows_settings)


def check_admin_keys(access: CallerAccess) -> None:
    if set(access.api_keys) & set(access.admin_keys):
        raise StartupError("The admin key is also an API key. The admin API needs one of its own.")


def read_identity(certificate: Path | None, key: Path | None, flag: str) -> Identity | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise StartupError(f"{flag}-cert and {flag}-key go together.")
    identity = Identity(read_file(certificate), read_file(key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise StartupError(
            f"{certificate} and {key} must be a certificate and its own key, "
            "in PEM and with no passphrase."
        ) from None
    return identity


def read_authority(file: Path) -> bytes:
    authority = read_file(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise StartupError(f"{file} holds no certificate in PEM.") from None
    return authority


def read_file(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise StartupError(f"{file} is over the limit of {_MAX_FILE_BYTES} bytes for credentials.")
    return content
