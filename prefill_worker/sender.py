"""Sends a prompt's KV layer by layer, just behind the forward pass that computes it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SampledToken
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.kv_transfer.frames import (
    PREFIX_BYTES,
    Kind,
    KvRegion,
    frame_regions,
    write_prefix,
)
from phasesplit.kv_transfer.threads import run_in_thread
from phasesplit.kv_transfer.transport import FrameWriter, KvNotHeld, KvRequest, RegionOutOfRange
from phasesplit.rpc.worker_messages import encode_sampled
from phasesplit.v1.worker_pb2 import KvHeader, KvTrailer
from prefill_worker.progress import LayerProgress

WAITING_EVERY_S = 1.0

_log = logging.getLogger(__name__)


class HeldPrompt(Protocol):
    """What a sender reads from a prefill-only sequence."""

    @property
    def num_prefill_tokens(self) -> int: ...
    @property
    def blocks(self) -> Sequence[int]: ...
    @property
    def state_slot(self) -> int: ...
    @property
    def first_sampled(self) -> SampledToken | None: ...


class KvSender:
    """Sends one rank's heads, on a thread of its own.

    It builds one frame at a time, so a receiver that pauses costs no more memory than that.
    """

    def __init__(
        self,
        staging: KvStaging,
        fingerprint: Fingerprint,
        sequence: HeldPrompt,
        progress: LayerProgress,
        writer: FrameWriter,
    ) -> None:
        self._staging, self._fingerprint, self._sequence = staging, fingerprint, sequence
        self._progress, self._writer = progress, writer
        self._layout = staging.layout
        self._is_aborted = False
        self._waited_s = 0.0

    async def send(self, request: KvRequest) -> None:
        for region in request.regions:
            _check_region(region, self._layout, self._sequence.num_prefill_tokens)
        self._attempt_id = request.attempt_id
        began_s = time.monotonic()
        await run_in_thread(lambda: self._send(request), self._abort)
        _log.debug(
            "Rank %d sent KV of attempt %d in %.3f s, of which it waited %.3f s for the prefill",
            *(
                self._layout.shard.rank,
                self._attempt_id,
                time.monotonic() - began_s,
                self._waited_s,
            ),
        )

    def _send(self, request: KvRequest) -> None:
        self._send_message(Kind.HEADER, KvHeader(fingerprint=self._fingerprint).SerializeToString())
        regions = [region for region in request.regions if region.num_rows]
        while regions:
            # Take every token that the first layer has stored, and follow those through the rest.
            self._until(lambda: any(map(self._num_ready_tokens, regions)))  # noqa: B023
            counts = list(zip(regions, map(self._num_ready_tokens, regions), strict=True))
            self._send_rows([r._replace(tokens=r.tokens[:count]) for r, count in counts if count])
            regions = [r._replace(tokens=r.tokens[count:]) for r, count in counts]
            regions = [region for region in regions if region.tokens]
        first = None
        if self._layout.shard.rank == 0:  # Only it samples.
            self._until(lambda: self._sequence.first_sampled is not None)
            assert self._sequence.first_sampled
            first = encode_sampled(self._sequence.first_sampled)
        trailer = KvTrailer(first_token=first, waited_s=self._waited_s)
        self._send_message(Kind.TRAILER, trailer.SerializeToString())

    def _abort(self) -> None:
        self._is_aborted = True
        self._progress.wake()
        self._writer.abort()

    def _send_rows(self, regions: list[KvRegion]) -> None:
        staging, groups, sequence = self._staging, self._layout.groups, self._sequence
        # Read the block table only now: a prefix cache hit may replace uncomputed blocks.
        slots = {
            each.group: staging.slots_of(sequence.blocks, sequence.state_slot, each.group)
            for each in regions
        }
        frames = [
            frame
            for region in regions
            for frame in frame_regions(region, staging.frame_rows(region))
        ]
        for frame in sorted(frames, key=lambda each: groups[each.group].layers[each.layers[-1]]):
            self._until(partial(self._is_stored, frame))
            data = self._writer.reserve(PREFIX_BYTES + frame.size_bytes(groups))
            staging.read(frame, slots[frame.group], data[PREFIX_BYTES:])
            write_prefix(data, Kind.ROWS, frame, self._attempt_id)
            self._writer.send()

    def _is_stored(self, frame: KvRegion) -> bool:
        return self._num_ready_tokens(frame, layer_index=-1) == len(frame.tokens)

    def _num_ready_tokens(self, region: KvRegion, layer_index: int = 0) -> int:
        """How many of a region's tokens one of its layers has stored."""
        layer = self._layout.groups[region.group].layers[region.layers[layer_index]]
        stored = self._progress.num_computed_tokens[layer]
        if layer in self._layout.places:
            return max(0, min(stored, region.tokens.stop) - region.tokens.start)
        # A recurrent state changes until the prompt's last token.
        return len(region.tokens) if stored >= self._sequence.num_prefill_tokens else 0

    def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for the prefill, and meanwhile tell the receiver that this worker is alive."""
        if not condition():
            began_s = time.monotonic()
            while not self._progress.wait_for(
                lambda: self._is_aborted or condition(), WAITING_EVERY_S
            ):
                self._send_message(Kind.WAITING, b"")
            self._waited_s += time.monotonic() - began_s
        if self._is_aborted:
            raise KvNotHeld("the attempt was cancelled")

    def _send_message(self, kind: Kind, payload: bytes) -> None:
        data = self._writer.reserve(PREFIX_BYTES + len(payload))
        data[PREFIX_BYTES:] = payload
        write_prefix(data, kind, KvRegion(), self._attempt_id)
        self._writer.send()


async def wait_for_send(sending: asyncio.Task[None]) -> None:
    """Wait for the task that runs a `KvSender`. It is cancelled if its sequence ends."""
    try:
        await asyncio.wait([sending])
    finally:
        sending.cancel()
    if sending.cancelled():
        raise KvNotHeld("the attempt was cancelled")
    sending.result()


def _check_region(region: KvRegion, layout: KvLayout, prompt_tokens: int) -> None:
    group, layers, tokens, heads = region
    if group >= len(layout.groups):
        raise RegionOutOfRange(
            f"the model has {len(layout.groups)} layer groups, and no group {group}"
        )
    num_layers, held = len(layout.groups[group].layers), layout.rows_to_resume(group, prompt_tokens)
    if not (layers and layers[-1] < num_layers and _is_within(tokens, held)):
        raise RegionOutOfRange(
            f"group {group} has {num_layers} layers of the tokens {held.start} to {held.stop}"
        )
    own = layout.groups[group].own_heads
    if not (heads and _is_within(heads, own)):
        raise RegionOutOfRange(
            f"rank {layout.shard.rank} holds the KV heads {own[0]} to {own[-1]} of group {group}"
        )


def _is_within(part: range, whole: range) -> bool:
    return part.step == 1 and whole.start <= part.start <= part.stop <= whole.stop
