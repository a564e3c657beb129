"""Keys and certificates: where they are read from, and what they may look like."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from phasesplit.core.errors import StartupError

API_KEY_VARIABLE = "PHASESPLIT_API_KEY"
ADMIN_KEY_VARIABLE = "PHASESPLIT_ADMIN_KEY"
CLUSTER_SECRET_VARIABLE = "PHASESPLIT_CLUSTER_SECRET"
WORKER_TLS_NAME = "phasesplit-worker"
"""The name in every worker's certificate, since workers' addresses are not known in advance."""

_KEY = re.compile(r"[!-~]{1,1024}")
_MAX_FILE_BYTES = 1 << 20

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Identity:
    """A server's TLS certificate and private key, in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class CallerAccess:
    """How callers and the router authenticate each other."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    identity: Identity | None = None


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


def checked_key(key: str, source: str) -> str:
    if not _KEY.fullmatch(key):
        # Unlike other errors, this one must not show the value.
        raise StartupError(f"{source} must be 1 to 1024 ASCII characters, with no spaces.")
    return key


def read_keys(variable: str, file: Path | None = None) -> tuple[str, ...]:
    """Read keys from the file, or else the variable. Lines or commas separate them."""
    if file is None and variable not in os.environ:
        return ()
    text = _read(file).decode("utf-8-sig", "replace") if file else os.environ[variable]
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    keys = [key for line in lines for part in line.split(",") if (key := part.strip())]
    if not keys:
        # A secret that failed to mount must not leave the server open.
        raise StartupError(f"{file or variable} holds no key. Give it one, or leave it out.")
    return tuple(checked_key(key, f"Each key in {file or variable}") for key in keys)


def read_identity(certificate: Path | None, key: Path | None, flag: str) -> Identity | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise StartupError(f"{flag}-cert and {flag}-key go together.")
    identity = Identity(_read(certificate), _read(key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise StartupError(
            f"{certificate} and {key} must be a certificate and its own key, "
            "in PEM and with no passphrase."
        ) from None
    return identity


def read_authority(file: Path) -> bytes:
    authority = _read(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise StartupError(f"{file} holds no certificate in PEM.") from None
    return authority


def _read(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise StartupError(f"{file} is over the limit of {_MAX_FILE_BYTES} bytes for credentials.")
    return content
