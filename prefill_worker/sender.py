"""Sends a prompt's KV layer by layer, just behind the forward pass that computes it."""

from collections.abc import Callable
from dataclasses import dataclass

from phasesplit.engine.engine import Engine
from phasesplit.engine.execution.inputs import Ints, slots_of
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.frames import Frame, Kind, frame_extents
from phasesplit.kv_transfer.transport import WriteFrame
from phasesplit.rpc.worker_messages import encode_sampled
from phasesplit.v1.worker_pb2 import KvHeader
from prefill_worker.progress import LayerProgress

WAITING_EVERY_S = 1.0


@dataclass
class KvSender:
    """Holds one frame at a time, so a receiver that pauses costs no more memory than that."""

    engine: Engine
    sequence: Sequence
    progress: LayerProgress
    write: WriteFrame

    async def send(self, layers: range, tokens: range) -> None:
        header = KvHeader(fingerprint=self.engine.fingerprint)
        await self._send(Frame(Kind.HEADER, header.SerializeToString()))
        while tokens:
            # Take every token that the first layer has stored, and follow those through the rest.
            await self._until_stored(layers[0], tokens.start + 1)
            chunk = tokens[: self.progress.num_computed_tokens[layers[0]] - tokens.start]
            # Read the block table only now: a prefix cache hit may replace uncomputed blocks.
            slots = slots_of(self.sequence.blocks)
            for extent in frame_extents(layers, chunk, self.engine.staging.frame_rows):
                await self._send_rows(*extent, slots)
            tokens = tokens[len(chunk) :]
        await self._until(lambda: self.sequence.first_sampled)
        assert self.sequence.first_sampled
        first = encode_sampled(self.sequence.first_sampled)
        await self._send(Frame(Kind.FIRST_TOKEN, first.SerializeToString()))

    async def _send_rows(self, layers: range, tokens: range, slots: Ints) -> None:
        await self._until_stored(layers[-1], tokens.stop)

        def encode() -> bytes:
            with self.engine.staging.read(layers, slots[tokens.start : tokens.stop]) as rows:
                return Frame(Kind.ROWS, rows, layers, tokens).encode(self.sequence.job.attempt_id)

        await self.write(await self.engine.staging.run(encode))

    async def _until_stored(self, layer: int, tokens: int) -> None:
        await self._until(lambda: self.progress.num_computed_tokens[layer] >= tokens)

    async def _until(self, condition: Callable[[], object]) -> None:
        """Wait for the prefill, and meanwhile tell the receiver that this worker is alive."""
        while not (condition() or await self.progress.wait_for(condition, WAITING_EVERY_S)):
            await self._send(Frame(Kind.WAITING))

    async def _send(self, frame: Frame) -> None:
        await self.write(frame.encode(self.sequence.job.attempt_id))
