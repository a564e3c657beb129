"""Runs the vision encoder on its own thread, so that decoding sequences do not wait for it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch

from phasesplit.core.errors import first_line
from phasesplit.core.events import EndReason
from phasesplit.core.images import Tile
from phasesplit.engine.execution.runtime import Runtime
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.model.vision import EMBEDDING_CACHE_BYTES, VisionEncoder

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
    ) -> None:
        self._encoder = encoder
        self._runtime = runtime
        self._count_threads = count_threads
        self._abort = abort
        self._wake = wake
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._waiting: WeakValueDictionary[bytes, _Image] = WeakValueDictionary()
        """Files by digest. Each of a request's `n` choices sends the files, and one copy is kept.
        """
        self._thread = ThreadPoolExecutor(1, "vision")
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
        return bool(self._tasks)

    def add(self, sequence: Sequence, files: list[bytes]) -> None:
        if sequence not in self._tasks:  # The router may have had to send them twice.
            digests = [tile.digest for tile in sequence.job.tiles if tile.number == 0]
            images = [
                self._waiting.setdefault(digest, _Image(digest, file))
                for digest, file in zip(digests, files, strict=True)
            ]
            self._tasks[sequence] = asyncio.create_task(self._encode_all(sequence, images))
            self._wake()  # The worker is busy now, and wants its cores.

    async def _encode_all(self, sequence: Sequence, images: list[_Image]) -> None:
        try:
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
        loop, pixels = asyncio.get_running_loop(), None
        while missing := self._missing_tiles(sequence, digest):
            if pixels is None:
                count = 1 + max(tile.number for tile in sequence.job.tiles if tile.digest == digest)
                pixels = await loop.run_in_executor(
                    self._thread, self._encoder.preprocess, file, count
                )
            tile = missing[0]
            rows = await loop.run_in_executor(self._thread, self._embed, pixels[tile.number])
            sequence.embeddings[tile] = rows
            if scope := sequence.job.cache_scope:
                self._embedding_cache[scope, digest, tile.number] = rows
                if len(self._embedding_cache) * rows.nbytes > EMBEDDING_CACHE_BYTES:
                    self._embedding_cache.popitem(last=False)

    def _embed(self, pixels: torch.Tensor) -> torch.Tensor:
        results: list[torch.Tensor] = []
        embed, threads = self._encoder.embed, self._count_threads
        self._runtime.compute.submit(lambda: results.append(embed(pixels, threads))).result()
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
