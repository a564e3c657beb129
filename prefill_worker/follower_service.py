"""Answers a fetch of a follower's KV heads.

Only rank 0 knows the sequences. So a follower asks it first, and rank 0 then keeps the sequence's
blocks for as long as the follower is sending, and tells it how far the prefill has come.
"""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from phasesplit.core.kv.fingerprint import Fingerprint
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.parallel.link import RankLink
from phasesplit.kv_transfer.transport import FrameWriter, KvNotHeld, KvRequest
from prefill_worker.progress import LayerProgress
from prefill_worker.sender import KvSender, wait_for_send


@dataclass
class _Prompt:
    """A copy of what `KvSender` reads from rank 0's sequence."""

    progress: LayerProgress
    num_prefill_tokens: int = 0
    blocks: list[int] = field(default_factory=list)
    state_slot: int = 0
    first_sampled: None = None


class _Stream(NamedTuple):
    request: KvRequest
    writer: FrameWriter
    prompt: _Prompt
    sending: asyncio.Future[asyncio.Task[None]]
    """The task that sends it, once rank 0 has agreed."""


class FollowerPrefillService:
    def __init__(self, link: RankLink, staging: KvStaging, fingerprint: Fingerprint) -> None:
        self._link, self._staging, self._fingerprint = link, staging, fingerprint
        self._stream_ids = itertools.count()
        self._streams: dict[int, _Stream] = {}
        self._prompts: WeakValueDictionary[int, _Prompt] = WeakValueDictionary()
        """By attempt id, for as long as a stream has one."""
        link.handlers |= {"kv_stored": self._update, "send_kv": self._send, "kv_gone": self._refuse}

    async def send_kv(self, request: KvRequest, writer: FrameWriter) -> None:
        new = _Prompt(LayerProgress(self._staging.layout.num_layers, 0))
        prompt = self._prompts.setdefault(request.attempt_id, new)
        stream_id, sending = next(self._stream_ids), asyncio.get_running_loop().create_future()
        self._streams[stream_id] = _Stream(request, writer, prompt, sending)
        self._link.notify("kv_requested", stream_id, request.attempt_id)
        try:
            await wait_for_send(await sending)
        finally:
            del self._streams[stream_id]
            if sending.done() and not sending.cancelled() and not sending.exception():
                sending.result().cancel()

    def _update(
        self, attempt_id: int, computed: list[int], tokens: int, blocks: list[int], state_slot: int
    ) -> None:
        if prompt := self._prompts.get(attempt_id):
            prompt.num_prefill_tokens, prompt.blocks, prompt.state_slot = tokens, blocks, state_slot
            prompt.progress.num_computed_tokens = computed
            prompt.progress.wake()

    async def _send(self, stream_id: int) -> None:
        if (stream := self._streams.get(stream_id)) and not stream.sending.done():
            request, writer, prompt, sending = stream
            sending.set_result(asyncio.current_task())  # type: ignore[arg-type]
            sender = KvSender(self._staging, self._fingerprint, prompt, prompt.progress, writer)
            await sender.send(request)

    def _refuse(self, stream_id: int) -> None:
        if (stream := self._streams.get(stream_id)) and not stream.sending.done():
            stream.sending.set_exception(KvNotHeld("the attempt's KV is not held here"))
