"""Fetches a job's KV from its prefill worker, and then lets the engine decode it."""

import asyncio

from decode_worker.fetcher import KvFetch, KvFetcher
from decode_worker.receiver import Received
from phasesplit.core.events import EndReason, KvLink
from phasesplit.engine.engine import Engine
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.kv_transfer.transport import KvTransport


class DecodeService:
    def __init__(self, engine: Engine, transport: KvTransport) -> None:
        self._engine = engine
        self._fetcher = KvFetcher(engine.staging, engine.fingerprint, transport)

    async def fetch_kv(self, sequence: Sequence) -> None:
        """Have every rank fetch its heads of the KV that this worker's own prefix cache lacks."""
        scheduler, fetch = self._engine.scheduler, self._describe_fetch(sequence)
        try:
            async with asyncio.TaskGroup() as group:
                ranks = [group.create_task(self._fetcher.fetch(fetch))]
                for link in self._engine.followers.links:
                    ranks.append(group.create_task(link.call("fetch_kv", fetch)))
        except ExceptionGroup as failures:
            # Whatever went wrong, the job must end, or its request would wait for ever.
            error = failures.exceptions[0]
            scheduler.end(sequence, EndReason.TRANSFER_FAILED, str(error) or type(error).__name__)
            return
        streams: list[Received] = [stream for rank in ranks for stream in rank.result()]
        slowest = max(streams, key=lambda each: each.took_s)
        kv_link = KvLink(sequence.job.kv_source, slowest.transport, slowest.took_s)
        first_token = next(each.first_token for each in streams if each.first_token)
        scheduler.receive_kv(sequence, first_token, sum(s.size_bytes for s in streams), kv_link)

    def _describe_fetch(self, sequence: Sequence) -> KvFetch:
        job, layout = sequence.job, self._engine.staging.layout
        rows = [
            layout.rows_to_resume(group, sequence.num_prefill_tokens)
            for group in range(len(layout.groups))
        ]
        # A recurrent state has no entry here. It is always fetched whole.
        for group, start in enumerate(sequence.fetch_starts):
            rows[group] = range(start, rows[group].stop)
        host = job.kv_source.rpartition(":")[0]
        senders = [job.kv_source, *(f"{host}:{port}" for port in job.kv_follower_ports)]
        return KvFetch(job.attempt_id, senders, rows, sequence.blocks, sequence.state_slot)
