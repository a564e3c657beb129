"""Checks the key of every call on a server, before any of its messages is read."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import grpc


class KeySet:
    """The keys that are accepted for some methods, and the message for a caller without one."""

    def __init__(self, keys: Iterable[str], refusal: str) -> None:
        self.refusal = refusal
        self.replace(keys)

    def replace(self, keys: Iterable[str]) -> None:
        self._digests = {digest(f"Bearer {key}") for key in keys}

    def accepts(self, authorization: str) -> bool:
        # Only digests are compared, so the time that this takes tells nothing about a key.
        return digest(authorization) in self._digests


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Checks each call against the key set for its method's prefix. None means no key is needed.

    A method that matches no prefix gets the default set, so a new method is never left open.
    """

    def __init__(
        self,
        default: KeySet | None,
        by_prefix: Mapping[str, KeySet | None] | None = None,
        on_refusal: Callable[[Mapping[str, str]], None] = lambda metadata: None,
    ) -> None:
        self._on_refusal = on_refusal
        self._keys_by_prefix = [*(by_prefix or {}).items(), ("", default)]

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        keys = next(keys for prefix, keys in self._keys_by_prefix if method.startswith(prefix))
        metadata = dict(handler_call_details.invocation_metadata)
        if keys is None or keys.accepts(metadata.get("authorization", "")):
            return await continuation(handler_call_details)
        self._on_refusal(metadata)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, keys.refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
