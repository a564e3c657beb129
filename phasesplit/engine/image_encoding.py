"""Runs the vision encoder on its own thread, so that decoding sequences do not wait for it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import torch

from phasesplit.core.errors import PhasesplitError, first_line
from phasesplit.core.events import EndReason
from phasesplit.core.images import Tile
from phasesplit.engine.execution.runtime import Runtime
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.engine.watchdog import EngineHung
from phasesplit.model.vision import EMBEDDING_CACHE_BYTES, VisionEncoder

TILE_TIMEOUT_S = 300.0
"""The limit for decoding one file, and for encoding one tile. The first also loads the encoder."""
MAX_STUCK_THREADS = 4
"""The worker exits once this many threads are stuck decoding files."""
_EXIT_GRACE_S = 2.0
"""Before the worker exits for a hung encoder: time to report why the request failed."""

_log = logging.getLogger(__name__)


@dataclass
class _Image:
    digest: bytes
    file: bytes


class ImageEncoding:
    def __init__(
        self,
        encoder: VisionEncoder,
        runtime: Runtime,
        count_threads: Callable[[], int],
        abort: Callable[[Sequence, EndReason, str], None],
        wake: Callable[[], None],
        wait_for_tier: Callable[[Sequence], Awaitable[None]],
    ) -> None:
        self._encoder = encoder
        self._runtime = runtime
        self._count_threads = count_threads
        self._abort = abort
        self._wake = wake
        self._wait_for_tier = wait_for_tier
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._waiting: WeakValueDictionary[tuple[bytes, bytes], _Image] = WeakValueDictionary()
        """Files by tenant and digest, so that a request's `n` choices need only one upload."""
        self._last_upload: list[_Image] = []
        """Keeps its files in `_waiting`, for choices that are admitted after the others finish."""
        self._thread = ThreadPoolExecutor(1, "vision")
        self._stuck_calls: list[Future[torch.Tensor]] = []
        self._is_hung = asyncio.Event()
        self._lock = asyncio.Lock()
        """Held for one image at a time, so that a request with many images does not block others.
        """
        self._embedding_cache: OrderedDict[tuple[bytes, bytes, int], torch.Tensor] = OrderedDict()
        """Recent tiles' embeddings, by cache scope, image digest and tile number.

        The prefix cache holds only full blocks, so a second question about an image usually needs
        its last tile again.
        """

    @property
    def is_busy(self) -> bool:
        return any(not sequence.is_loading for sequence in self._tasks)

    async def watch(self) -> None:
        """Raise `EngineHung` once only a new process could encode images again."""
        await self._is_hung.wait()
        await asyncio.sleep(_EXIT_GRACE_S)
        raise EngineHung(f"The image encoder has made no progress for {TILE_TIMEOUT_S:g} s.")

    def add(self, sequence: Sequence, files: list[bytes]) -> bool:
        """Start encoding a sequence's images. Return False if a file is needed and is not here."""
        if sequence in self._tasks:
            return True  # The router may have had to send them twice.
        tenant = sequence.job.tenant
        digests = [tile.digest for tile in sequence.job.tiles if tile.number == 0]
        if files:
            self._last_upload = [
                self._waiting.setdefault((tenant, digest), _Image(digest, file))
                for digest, file in zip(digests, files, strict=True)
            ]
        needed = [digest for digest in digests if self._missing_tiles(sequence, digest)]
        images = [image for digest in needed if (image := self._waiting.get((tenant, digest)))]
        if len(images) < len(needed):
            return False
        self._tasks[sequence] = asyncio.create_task(self._encode_all(sequence, images))
        self._wake()  # The worker is busy now, and wants its cores.
        return True

    async def _encode_all(self, sequence: Sequence, images: list[_Image]) -> None:
        try:
            await self._wait_for_tier(sequence)  # Tiles whose KV it loads need no encoding.
            for image in images:
                if self._missing_tiles(sequence, image.digest):
                    async with self._lock:
                        await self._encode(sequence, image.digest, image.file)
        except Exception as error:  # transformers and torch raise many kinds.
            _log.exception("Encoding an image failed")
            detail = f"The worker could not encode an image: {first_line(error)}"
            self._abort(sequence, EndReason.FAILED, detail)
        finally:
            del self._tasks[sequence]
            self._wake()  # The worker may be idle now.

    async def _encode(self, sequence: Sequence, digest: bytes, file: bytes) -> None:
        pixels = None
        while missing := self._missing_tiles(sequence, digest):
            if pixels is None:
                count = 1 + max(tile.number for tile in sequence.job.tiles if tile.digest == digest)
                preprocess = partial(self._encoder.preprocess, file, count)
                pixels = await self._run(preprocess, is_thread_safe=True)
            tile = missing[0]
            rows = await self._run(partial(self._embed, pixels[tile.number]), is_thread_safe=False)
            sequence.embeddings[tile] = rows
            if scope := sequence.job.cache_scope:
                self._embedding_cache[scope, digest, tile.number] = rows
                if len(self._embedding_cache) * rows.nbytes > EMBEDDING_CACHE_BYTES:
                    self._embedding_cache.popitem(last=False)

    async def _run(self, work: Callable[[], torch.Tensor], is_thread_safe: bool) -> torch.Tensor:
        """Run `work` on the encoder's thread, within the time limit.

        A thread cannot be stopped. A stuck one is replaced if another may safely run beside it.
        Otherwise the worker exits, and the router resubmits its other requests.
        """
        if self._is_hung.is_set():
            await asyncio.Future()  # Until the worker exits.
        call = self._thread.submit(work)
        result = asyncio.wrap_future(call)
        if (await asyncio.wait([result], timeout=TILE_TIMEOUT_S))[0]:
            return result.result()
        result.cancel()
        self._stuck_calls = [each for each in self._stuck_calls if not each.done()] + [call]
        if is_thread_safe and len(self._stuck_calls) < MAX_STUCK_THREADS:
            self._thread.shutdown(wait=False)
            self._thread = ThreadPoolExecutor(1, "vision")
        else:
            self._is_hung.set()
        raise PhasesplitError(f"it made no progress for {TILE_TIMEOUT_S:g} s")

    def _embed(self, pixels: torch.Tensor) -> torch.Tensor:
        results: list[torch.Tensor] = []
        embed, threads = self._encoder.embed, self._count_threads
        self._runtime.vision.submit(lambda: results.append(embed(pixels, threads))).result()
        return results[0]

    def _missing_tiles(self, sequence: Sequence, digest: bytes) -> list[Tile]:
        """Give the sequence this image's cached tiles, and return those that must be encoded."""
        missing = []
        start, end = sequence.num_scheduled_tokens, sequence.num_prefill_tokens
        for tile in sequence.tiles_between(start, end):
            if tile.digest == digest and tile not in sequence.embeddings and not sequence.ended:
                if (
                    key := (sequence.job.cache_scope, digest, tile.number)
                ) in self._embedding_cache:
                    self._embedding_cache.move_to_end(key)
                    sequence.embeddings[tile] = self._embedding_cache[key]
                else:
                    missing.append(tile)
        self._wake()
        return missing
