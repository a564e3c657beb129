"""Answers a decode worker's fetch of the KV of a prefill-only job."""

import asyncio
from weakref import WeakKeyDictionary

from phasesplit.core.kv_layout import KvLayout
from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence, Step
from phasesplit.kv_transfer.frames import KvRegion
from phasesplit.kv_transfer.threads import run_in_thread
from phasesplit.kv_transfer.transport import FrameWriter, KvNotHeld, KvRequest, RegionOutOfRange
from prefill_worker.progress import LayerProgress
from prefill_worker.sender import KvSender


class PrefillService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._progress: WeakKeyDictionary[Sequence, LayerProgress] = WeakKeyDictionary()
        engine.on_kv_stored = self._on_kv_stored

    async def send_kv(self, request: KvRequest, writer: FrameWriter) -> None:
        engine = self._engine
        sequence = engine.scheduler.sequences.get(request.attempt_id)
        if sequence is None or sequence.ended or not sequence.job.prefill_only:
            raise KvNotHeld("the attempt's KV is not held here")
        for region in request.regions:
            _check_region(region, engine.staging.layout, sequence.num_prefill_tokens)
        sender = KvSender(engine, sequence, self._progress_of(sequence), writer)
        transfer = engine.start_transfer(
            sequence, run_in_thread(lambda: sender.send(request), sender.abort)
        )
        try:
            await asyncio.wait([transfer])
        finally:
            transfer.cancel()
        if transfer.cancelled():
            raise KvNotHeld("the attempt was cancelled")
        transfer.result()

    def _on_kv_stored(self, step: Step, last_layer: int) -> None:
        for chunk in step:
            if chunk.sequence.job.prefill_only:
                self._progress_of(chunk.sequence).advance(last_layer, chunk.end)

    def _progress_of(self, sequence: Sequence) -> LayerProgress:
        new = LayerProgress(self._engine.staging.layout.num_layers, sequence.num_computed_tokens)
        return self._progress.setdefault(sequence, new)


def _check_region(region: KvRegion, layout: KvLayout, prompt_tokens: int) -> None:
    group, layers, tokens, heads = region
    if group >= len(layout.groups):
        raise RegionOutOfRange(
            f"the model has {len(layout.groups)} layer groups, and no group {group}"
        )
    num_layers, held = len(layout.groups[group].layers), layout.rows_to_resume(group, prompt_tokens)
    has_tokens = tokens.step == 1 and held.start <= tokens.start <= tokens.stop <= held.stop
    if not (layers and layers[-1] < num_layers and has_tokens):
        raise RegionOutOfRange(
            f"group {group} has {num_layers} layers of the tokens {held.start} to {held.stop}"
        )
    if heads != range(kv_heads := layout.groups[group].kv_heads):
        raise RegionOutOfRange(f"a transfer must cover all {kv_heads} KV heads")
