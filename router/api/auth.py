"""Which keys are accepted for which routes, and who a caller is."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from grpc_health.v1 import health

from phasesplit.rpc.auth import AuthInterceptor, KeySet, digest
from phasesplit.rpc.channels import is_loopback
from phasesplit.rpc.credentials import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, CallerAccess
from phasesplit.rpc.key_list import KeySettings
from router import limits

_UNNAMED = KeySettings()
_NOT_PRINTABLE = re.compile(r"[^ -~]")


class Caller(NamedTuple):
    """Who made a call, as of its arrival. A later change to the keys does not affect the call."""

    tenant: bytes = b""
    key: KeySettings = _UNNAMED
    request_id: str = ""
    """Its own `X-Request-Id`, cut short and made printable."""
    traceparent: str = ""
    tracestate: str = ""


ANONYMOUS = Caller()


class AuthPolicy:
    """The keys for each group of routes. None means that no key is needed."""

    def __init__(self, access: CallerAccess, host: str) -> None:
        self.generate: KeySet | None = None
        self.monitor: KeySet | None = None
        self.admin: KeySet | None = None
        if access.api_keys:
            refusal = f"The API key is missing or wrong. Set {API_KEY_VARIABLE}."
            self.generate, self.monitor = KeySet((), refusal), KeySet((), refusal)
        if access.admin_keys:
            self.admin = KeySet((), f"The admin key is missing or wrong. Set {ADMIN_KEY_VARIABLE}.")
        elif access.api_keys or not is_loopback(host):
            # Without an admin key, admin calls work only on a loopback server with no API keys.
            refusal = f"The server has no admin key. Start it with {ADMIN_KEY_VARIABLE}."
            self.admin = KeySet((), refusal)
        self._settings: dict[bytes, KeySettings] = {}
        """By digest. Removed keys stay, so that the log can say who still sends one."""
        self.set_keys(access)

    def set_keys(self, access: CallerAccess) -> None:
        """Replace the keys. Which routes need one is fixed at start-up."""
        for key_set, keys in (
            (self.generate, access.api_keys),
            (self.monitor, access.api_keys + access.admin_keys),
            (self.admin, access.admin_keys),
        ):
            if key_set:
                key_set.replace(keys)
        for key in access.api_keys:
            self._settings[digest(f"Bearer {key}")] = access.key_settings.get(key, _UNNAMED)

    def caller_of(self, authorization: str, headers: Mapping[str, str]) -> Caller:
        """Identify a caller by its HTTP headers or gRPC metadata. This does not check its key.

        Each name is a tenant, and so is each key without one. With no keys, all callers are one.
        """
        tenant, key = b"", _UNNAMED
        if self.generate:
            tenant = digest(authorization)
            if (key := self._settings.get(tenant, _UNNAMED)).name:
                tenant = digest(f"Name {key.name}")
        if request_id := headers.get("x-request-id", ""):
            request_id = _NOT_PRINTABLE.sub("?", request_id[: limits.MAX_REQUEST_ID_CHARS])
        trace = headers.get("traceparent", ""), headers.get("tracestate", "")
        return Caller(tenant, key, request_id, *trace)

    def caller_of_grpc(self, metadata: Mapping[str, str]) -> Caller:
        return self.caller_of(metadata.get("authorization", ""), metadata)


def grpc_interceptor(auth: AuthPolicy, on_refusal: Callable[[Caller], None]) -> AuthInterceptor:
    by_prefix = {
        f"/{health.SERVICE_NAME}/": None,
        "/phasesplit.v1.Admin/": auth.admin,
        "/phasesplit.v1.Inference/Status": auth.monitor,
    }
    return AuthInterceptor(
        auth.generate, by_prefix, lambda metadata: on_refusal(auth.caller_of_grpc(metadata))
    )
