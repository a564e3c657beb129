"""Streams a prompt's KV to the decode worker, layer by layer, while it is being computed."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from phasesplit.core.events import Job
from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.inputs import Ints, slots_of
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer import frames
from phasesplit.kv_transfer.frames import Frame, Kind, frame_extents
from phasesplit.rpc.worker_messages import encode_sampled
from phasesplit.v1.worker_pb2 import FetchKvRequest, KvHeader

WAITING_EVERY_S = 1.0

Write = Callable[[bytes], Awaitable[None]]


class PrefillService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def start(self, job: Job) -> None:
        self._engine.admit(job)

    def add_to(self, server: grpc.aio.Server) -> None:
        method: grpc.RpcMethodHandler[FetchKvRequest, bytes]
        method = grpc.unary_stream_rpc_method_handler(self._fetch_kv, FetchKvRequest.FromString)
        methods = {frames.KV_METHOD: method}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(frames.KV_SERVICE, methods)]
        )

    async def _fetch_kv(
        self, request: FetchKvRequest, context: grpc.aio.ServicerContext[FetchKvRequest, bytes]
    ) -> None:
        sequence = self._engine.scheduler.sequences.get(request.attempt_id)
        if sequence is None or sequence not in self._engine.progress:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the attempt's KV is not held here")
        all_layers = range(self._engine.staging.shape.layers)
        layers = all_layers[request.first_layer :: request.layer_step or 1]
        if (
            not layers
            or not request.start_token <= request.end_token <= sequence.num_prefill_tokens
        ):
            detail = (
                f"the attempt has {len(all_layers)} layers of {sequence.num_prefill_tokens} tokens"
            )
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, detail)
        sender = _Sender(self._engine, sequence, context.write)
        tokens = range(request.start_token, request.end_token)
        transfer = self._engine.start_transfer(sequence, sender.send(layers, tokens))
        try:
            await asyncio.wait([transfer])
        finally:
            transfer.cancel()
        if transfer.cancelled():
            await context.abort(grpc.StatusCode.NOT_FOUND, "the attempt was cancelled")
        transfer.result()


class _Sender:
    """Holds one frame at a time, so a receiver that pauses costs no more memory than that."""

    def __init__(self, engine: Engine, sequence: Sequence, write: Write) -> None:
        self._engine = engine
        self._sequence = sequence
        self._progress = engine.progress[sequence]
        self._write = write

    async def send(self, layers: range, tokens: range) -> None:
        header = KvHeader(fingerprint=self._engine.fingerprint)
        await self._send(Frame(Kind.HEADER, header.SerializeToString()))
        while tokens:
            # Take all that has reached the first layer, and follow it through the others.
            await self._until_stored(layers[0], tokens.start + 1)
            chunk = tokens[: self._progress.num_computed_tokens[layers[0]] - tokens.start]
            # Only now, since a block that is not stored yet may be swapped for a cached one.
            slots = slots_of(self._sequence.blocks)
            for extent in frame_extents(layers, chunk, self._engine.staging.frame_rows):
                await self._send_rows(*extent, slots)
            tokens = tokens[len(chunk) :]
        await self._until(lambda: self._sequence.first_sampled)
        assert self._sequence.first_sampled
        first = encode_sampled(self._sequence.first_sampled)
        await self._send(Frame(Kind.FIRST_TOKEN, first.SerializeToString()))

    async def _send_rows(self, layers: range, tokens: range, slots: Ints) -> None:
        await self._until_stored(layers[-1], tokens.stop)
        staging = self._engine.staging

        def encode() -> bytes:
            with staging.read(layers, slots[tokens.start : tokens.stop]) as rows:
                return Frame(Kind.ROWS, rows, layers, tokens).encode(self._sequence.job.attempt_id)

        await self._write(await staging.run(encode))

    async def _until_stored(self, layer: int, tokens: int) -> None:
        await self._until(lambda: self._progress.num_computed_tokens[layer] >= tokens)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not (condition() or await self._progress.wait_for(condition, WAITING_EVERY_S)):
            await self._send(Frame(Kind.WAITING))

    async def _send(self, frame: Frame) -> None:
        await self._write(frame.encode(self._sequence.job.attempt_id))
