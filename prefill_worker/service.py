"""Answers a decode worker's fetch of the KV of a prefill-only job."""

import asyncio
from weakref import WeakKeyDictionary

from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence, Step
from phasesplit.kv_transfer.transport import KvNotHeld, KvRegion, RegionOutOfRange, WriteFrame
from prefill_worker.progress import LayerProgress
from prefill_worker.sender import KvSender


class PrefillService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._progress: WeakKeyDictionary[Sequence, LayerProgress] = WeakKeyDictionary()
        engine.on_kv_stored = self._on_kv_stored

    async def send_kv(self, attempt_id: int, region: KvRegion, write: WriteFrame) -> None:
        engine, shape = self._engine, self._engine.staging.shape
        sequence = engine.scheduler.sequences.get(attempt_id)
        if sequence is None or sequence.ended or not sequence.job.prefill_only:
            raise KvNotHeld("the attempt's KV is not held here")
        (layers, tokens, heads), length = region, sequence.num_prefill_tokens
        has_tokens = tokens.step == 1 and tokens.start <= tokens.stop <= length
        if not (layers and layers[-1] < shape.layers and has_tokens):
            raise RegionOutOfRange(f"the attempt has {shape.layers} layers of {length} tokens")
        if heads != range(shape.kv_heads):
            raise RegionOutOfRange(f"a transfer must cover all {shape.kv_heads} KV heads")
        sender = KvSender(engine, sequence, self._progress_of(sequence), write)
        transfer = engine.start_transfer(sequence, sender.send(layers, tokens))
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
        new = LayerProgress(self._engine.staging.shape.layers, sequence.num_computed_tokens)
        return self._progress.setdefault(sequence, new)
