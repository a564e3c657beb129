"""Answers a decode worker's fetch of the KV of a prefill-only job."""

from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from phasesplit.engine.engine import Engine
from phasesplit.engine.parallel.link import RankLink
from phasesplit.engine.scheduling.sequence import Sequence, Step
from phasesplit.kv_transfer.transport import FrameWriter, KvNotHeld, KvRequest
from prefill_worker.progress import LayerProgress
from prefill_worker.sender import KvSender, wait_for_send


class PrefillService:
    """The sending end on rank 0. `FollowerPrefillService` is its counterpart on other ranks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._progress: WeakKeyDictionary[Sequence, LayerProgress] = WeakKeyDictionary()
        self._sent_by_followers: WeakSet[Sequence] = WeakSet()
        engine.on_kv_stored = self._on_kv_stored
        for link in engine.followers.links:
            link.handlers["kv_requested"] = partial(self._let_follower_send, link)

    async def send_kv(self, request: KvRequest, writer: FrameWriter) -> None:
        if not (sequence := self._held_sequence(request.attempt_id)):
            raise KvNotHeld("the attempt's KV is not held here")
        engine, progress = self._engine, self._progress_of(sequence)
        sender = KvSender(engine.staging, engine.fingerprint, sequence, progress, writer)
        await wait_for_send(engine.start_transfer(sequence, sender.send(request)))

    def _let_follower_send(self, link: RankLink, stream_id: int, attempt_id: int) -> None:
        if not (sequence := self._held_sequence(attempt_id)):
            return link.notify("kv_gone", stream_id)
        self._sent_by_followers.add(sequence)
        link.notify("kv_stored", *self._state_of(sequence))
        transfer = self._engine.start_transfer(sequence, link.call("send_kv", stream_id))
        # In case it is cancelled before it has begun.
        transfer.add_done_callback(lambda _: link.notify("kv_gone", stream_id))

    def _held_sequence(self, attempt_id: int) -> Sequence | None:
        sequence = self._engine.scheduler.sequences.get(attempt_id)
        return sequence if sequence and sequence.job.prefill_only and not sequence.ended else None

    def _on_kv_stored(self, step: Step, last_layer: int) -> None:
        for chunk in step:
            if (sequence := chunk.sequence).job.prefill_only:
                self._progress_of(sequence).advance(last_layer, chunk.end)
                if sequence in self._sent_by_followers:
                    self._engine.followers.notify("kv_stored", *self._state_of(sequence))

    def _state_of(self, sequence: Sequence) -> tuple[object, ...]:
        """What a follower's sender needs to know."""
        return (
            sequence.job.attempt_id,
            self._progress_of(sequence).num_computed_tokens,
            sequence.num_prefill_tokens,
            sequence.blocks,
            sequence.state_slot,
        )

    def _progress_of(self, sequence: Sequence) -> LayerProgress:
        new = LayerProgress(self._engine.staging.layout.num_layers, sequence.num_computed_tokens)
        return self._progress.setdefault(sequence, new)
