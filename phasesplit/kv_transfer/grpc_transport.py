"""Moves KV frames over a gRPC stream, as raw bytes. Protobuf would copy each frame twice."""

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator

import grpc

from phasesplit.kv_transfer.frames import TransferError
from phasesplit.kv_transfer.transport import KvNotHeld, KvRegion, KvSource, RegionOutOfRange
from phasesplit.rpc.channels import open_worker_channel
from phasesplit.rpc.credentials import WorkerAccess
from phasesplit.v1.worker_pb2 import FetchKvRequest, Range

KV_SERVICE, KV_METHOD = "phasesplit.v1.KvSource", "FetchKv"


def encode_request(attempt_id: int, region: KvRegion) -> bytes:
    layers, tokens, heads = (Range(start=r.start, stop=r.stop, step=r.step) for r in region)
    request = FetchKvRequest(attempt_id=attempt_id, layers=layers, tokens=tokens, heads=heads)
    return request.SerializeToString()


class GrpcTransport:
    def __init__(self, server: grpc.aio.Server, access: WorkerAccess) -> None:
        self._server = server
        self._access = access
        self._channels: dict[tuple[str, int], grpc.aio.Channel] = {}
        """By address and first layer, so that each stripe has its own connection."""
        self._fetches: Counter[tuple[str, int]] = Counter()
        """How many are under way on each channel."""

    def serve(self, source: KvSource) -> None:
        async def answer(data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
            request = FetchKvRequest.FromString(data)
            ranges = (request.layers, request.tokens, request.heads)
            region = KvRegion(*(range(each.start, each.stop, each.step or 1) for each in ranges))
            try:
                # Writing to a receiver that has just cancelled fails. That is no fault.
                with contextlib.suppress(grpc.aio.InternalError):
                    await source(request.attempt_id, region, context.write)
            except KvNotHeld as error:
                await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
            except RegionOutOfRange as error:
                await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))

        methods = {KV_METHOD: grpc.unary_stream_rpc_method_handler(answer)}  # type: ignore[var-annotated]
        handler = grpc.method_handlers_generic_handler(KV_SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])

    async def fetch(self, address: str, attempt_id: int, region: KvRegion) -> AsyncGenerator[bytes]:
        if (key := (address, region.layers.start)) not in self._channels:
            await self._close_broken_channels()
        if key not in self._channels:
            self._channels[key] = open_worker_channel(address, self._access)
        method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        method = self._channels[key].unary_stream(f"/{KV_SERVICE}/{KV_METHOD}")
        request = encode_request(attempt_id, region)
        call = method(request, metadata=self._access.metadata, wait_for_ready=True)
        self._fetches[key] += 1
        try:
            while isinstance(data := await call.read(), bytes):
                yield data
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from None
        finally:
            call.cancel()
            self._fetches -= Counter([key])

    async def _close_broken_channels(self) -> None:
        """A worker restarts on a new port, so its old channels would otherwise pile up."""
        for key in list(self._channels):
            channel = self._channels.get(key)
            is_unused = channel and key not in self._fetches
            if channel and is_unused and channel.get_state() != grpc.ChannelConnectivity.READY:
                await self._channels.pop(key).close()

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()
