"""A worker's ranks as threads of this process, so that a test can read their whole logits.

The shards, collectives, sender and fetcher are the product's. Only the network is replaced.
"""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import torch

from decode_worker.fetcher import KvFetch, KvFetcher
from phasesplit.core.kv.blocks import blocks_for
from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.model_runner import ModelRunner
from phasesplit.engine.execution.staging import KvStaging
from phasesplit.engine.settings import Dtype, EngineSettings
from phasesplit.engine.startup.rank import Rank
from prefill_worker.progress import LayerProgress
from prefill_worker.sender import KvSender

MAX_TOKENS = 128
STATE_SLOT = 1


class ThreadRanks:
    """They hold one sequence. Their caches are filled with NaN before a transfer, so
    no missing head goes unnoticed."""

    def __init__(self, folder, degree, dtype=Dtype.FLOAT32, **settings):
        settings = EngineSettings("cpu", dtype, tensor_parallel=degree, **settings)
        self.ranks = [Rank(folder, settings, rank, None) for rank in range(degree)]
        memory = os.memfd_create("ranks")
        self.runners = []
        for index, rank in enumerate(self.ranks):
            if degree > 1:
                rank.connect(memory)
            rank.load(threads=1)
            layout = rank.layout_of(index)
            count = blocks_for(MAX_TOKENS) * layout.rules().num_groups
            self.runners.append(ModelRunner(rank.decoder, rank.backend, layout, count, 2))
        os.close(memory)
        self.layout = layout
        generator = torch.Generator().manual_seed(degree)
        self.blocks = torch.randperm(count, generator=generator).tolist()
        self.stagings = [KvStaging(runner.cache, runner.runtime) for runner in self.runners]

    def digest(self):
        return sum(rank.weights.digest() for rank in self.ranks)

    def logits(self, token_ids, start=0, on_layer_stored=lambda rank, layer: None):
        """Compute these tokens, and return the logits after each, which all ranks must agree on."""
        end, groups = start + len(token_ids), self.layout.rules().num_groups
        blocks, slots = self.blocks[: blocks_for(end) * groups], (STATE_SLOT if start else -1, 1)
        chunk = ChunkInput(start, end, token_ids, blocks, state_slots=slots)

        def run(runner):
            try:
                on_layer = partial(on_layer_stored, runner.decoder.shard.rank)
                forward, _ = runner.launch_forward([chunk], on_layer)
                return runner.logits(forward.hidden, range(len(token_ids)))
            except BaseException:
                for rank in self.ranks:
                    rank.collectives.release()
                raise

        with ThreadPoolExecutor(len(self.runners)) as threads:
            first, *others = threads.map(run, self.runners)
        assert all(first.equal(other) for other in others)
        return first

    def fetch_from(self, source, tokens, tamper=lambda frame: frame):
        """Take over the sequence that `source` has computed. Return the bytes that moved."""
        self.fill_with_nan()
        rows = [self.layout.rows_to_resume(g, tokens) for g in range(len(self.layout.groups))]
        fetch = KvFetch(7, range(len(source.ranks)), rows, self.blocks, STATE_SLOT)
        transport = _QueueTransport(source, tokens, tamper)

        async def fetch_all():
            fetchers = [KvFetcher(staging, {}, transport) for staging in self.stagings]
            return await asyncio.gather(*(each.fetch(fetch) for each in fetchers))

        return sum(stream.size_bytes for rank in asyncio.run(fetch_all()) for stream in rank)

    def fill_with_nan(self):
        for staging, runner in zip(self.stagings, self.runners, strict=True):
            for index, group in enumerate(staging.layout.groups):
                slots = torch.from_numpy(staging.slots_of(self.blocks, STATE_SLOT, index))
                size = len(group.layers) * len(slots) * group.row_bytes
                nans = torch.full((size,), 0xFF, dtype=torch.uint8)
                runner.cache.copy(group.layers, slots, nans, store=True)


class _QueueTransport:
    """An address is one of the source's ranks."""

    def __init__(self, source, tokens, tamper):
        self._source, self._tokens, self._tamper = source, tokens, tamper

    @contextlib.asynccontextmanager
    async def fetch(self, rank, request):
        source, frames = self._source, _Frames(self._tamper)
        prompt = SimpleNamespace(
            num_prefill_tokens=self._tokens,
            blocks=source.blocks,
            state_slot=STATE_SLOT,
            first_sampled=SampledToken(0),
        )
        progress = LayerProgress(source.layout.num_layers, self._tokens)
        await KvSender(source.stagings[rank], {}, prompt, progress, frames).send(request)
        yield frames


class _Frames:
    transport = "queue"

    def __init__(self, tamper):
        self._queue, self._tamper = SimpleQueue(), tamper

    def reserve(self, size_bytes):
        self._data = bytearray(size_bytes)
        return memoryview(self._data)

    def send(self):
        self._queue.put(self._tamper(bytes(self._data)))

    def read(self):
        return self._queue.get_nowait()

    def abort(self):
        pass
