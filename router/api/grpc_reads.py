"""Puts the reading of every gRPC request under the upload budget and its deadline.

gRPC reads a unary request before it calls the handler, with no time limit. So each handler is
served as one with streaming requests, which is the same on the wire, and reads the request itself.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from phasesplit.core.errors import InvalidRequest, PhasesplitError
from phasesplit.rpc.channels import MAX_REQUEST_BYTES
from phasesplit.rpc.status_codes import errors_as_status
from router import limits
from router.api.auth import AuthPolicy, Caller
from router.api.call_log import CallLog
from router.api.uploads import UploadBudget

_SLOW_AFTER_S = 1.0

Context = grpc.aio.ServicerContext[Any, Any]


class RawRequest(NamedTuple):
    data: bytearray
    caller: Caller


class BoundedReads(grpc.aio.ServerInterceptor):
    """A handler with no deserializer, as Generate, gets a `RawRequest`. Others take small ones."""

    def __init__(self, uploads: UploadBudget, auth: AuthPolicy, log: CallLog) -> None:
        self._uploads = uploads
        self._log = log
        self._other_uploads = UploadBudget(uploads.processes)
        """For all methods but Generate. Health checks need no key, so they get no one's share."""
        self._auth = auth

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler
        # Now, while the keys are still those that let it in.
        caller = self._auth.caller_of_grpc(dict(handler_call_details.invocation_metadata))

        async def serve(requests: object, context: Context) -> Any:
            deserialize = handler.request_deserializer
            async with errors_as_status(context):
                if deserialize is None:
                    request = await self._read_raw(context, caller)
                else:
                    data = await _read(context, self._other_uploads, b"")
                    limits.check_count("bytes in the request", len(data), limits.MAX_INLINE_BYTES)
                    request = parse_message(deserialize, data)
            return await (handler.unary_stream or handler.unary_unary)(request, context)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, None, handler.response_serializer)

    async def _read_raw(self, context: Context, caller: Caller) -> RawRequest:
        try:
            return RawRequest(await _read(context, self._uploads, caller.tenant), caller)
        except PhasesplitError as error:
            self._log.add_refusal("grpc", caller, error)
            raise


async def _read(context: Context, uploads: UploadBudget, tenant: bytes) -> bytearray:
    reading = asyncio.ensure_future(context.read())
    try:
        # Wait twice, so that one stall of the event loop does not make every read look slow.
        await asyncio.wait([reading], timeout=_SLOW_AFTER_S / 2)
        if not reading.done():
            await asyncio.wait([reading], timeout=_SLOW_AFTER_S / 2)
        if not reading.done():
            async with uploads.reading(tenant) as resize:
                resize(MAX_REQUEST_BYTES)  # gRPC does not tell the size until it has it all.
                await reading
    finally:
        reading.cancel()
    if not isinstance(data := reading.result(), bytes):
        raise InvalidRequest("The call has no request message.")
    return bytearray(data)


def parse_message(deserialize: Callable[[bytes], Any], data: bytearray) -> Any:
    try:
        return deserialize(bytes(data))
    except DecodeError:
        raise InvalidRequest("The request is not a valid protobuf message of its type.") from None
