"""Which keys are accepted for which routes."""

from collections.abc import Callable
from typing import NamedTuple

from grpc_health.v1 import health

from phasesplit.rpc.auth import AuthInterceptor, KeySet, digest
from phasesplit.rpc.channels import is_loopback
from phasesplit.rpc.credentials import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, CallerAccess


class AuthPolicy(NamedTuple):
    """The keys for each group of routes. None means that no key is needed."""

    generate: KeySet | None
    monitor: KeySet | None
    admin: KeySet | None

    def tenant_of(self, authorization: str) -> bytes:
        """Each API key is a tenant. Where there are none, all callers are one."""
        return digest(authorization) if self.generate else b""


def auth_policy(access: CallerAccess, host: str) -> AuthPolicy:
    generate = monitor = admin = None
    if access.api_keys:
        refusal = f"The API key is missing or wrong. Set {API_KEY_VARIABLE}."
        generate = KeySet(access.api_keys, refusal)
        monitor = KeySet(access.api_keys + access.admin_keys, refusal)
    if access.admin_keys:
        admin = KeySet(
            access.admin_keys, f"The admin key is missing or wrong. Set {ADMIN_KEY_VARIABLE}."
        )
    elif access.api_keys or not is_loopback(host):
        # Without an admin key, admin calls work only on a loopback server with no API keys.
        admin = KeySet((), f"The server has no admin key. Start it with {ADMIN_KEY_VARIABLE}.")
    return AuthPolicy(generate, monitor, admin)


def grpc_interceptor(auth: AuthPolicy, on_refusal: Callable[[], None]) -> AuthInterceptor:
    by_prefix = {
        f"/{health.SERVICE_NAME}/": None,
        "/phasesplit.v1.Admin/": auth.admin,
        "/phasesplit.v1.Inference/Status": auth.monitor,
    }
    return AuthInterceptor(auth.generate, by_prefix, on_refusal)
