"""The KV tier's store: an append-only log in segment files, of which the oldest is deleted first.

Writers take turns under a file lock, and make room before they write, so the cap holds at any
moment. Nothing is ever overwritten: a writer that dies leaves half a record, and the next one
begins a new segment. Each process learns what the others wrote by reading the new headers, so
there is no index on disk to go wrong.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from phasesplit.engine.tier.folder import DISK_FULL, OpenFolder, PrivateFolder
from phasesplit.engine.tier.records import HEADER_BYTES, BadRecord, Header

Bytes = NDArray[np.uint8]

_SEGMENTS = 64
"""A full store has about this many."""
_FRESH_SHARE = 0.75
"""An entry that is used again is rewritten once this share of the cap has been written after it.

That keeps what is in use from being deleted with its segment, as LRU would.
"""
_FILE_OVERHEAD_BYTES = 4096
_PAUSE_AFTER_FAILURE_S = 2.0
_WARN_EVERY_S = 600.0

_log = logging.getLogger(__name__)


@dataclass
class _Segment:
    size_bytes: int = 0
    scanned_bytes: int = 0
    """The end of its last good record."""
    is_broken: bool = False
    keys: list[bytes] = field(default_factory=list)


class TierStore:
    """No method raises for a fault of the disk. It is logged, and the entry is a miss.

    `refresh` and `append` must take turns. The other methods may be called from any thread.
    """

    def __init__(self, folder: PrivateFolder, cap_bytes: int, model_digest: str) -> None:
        self._folder, self._cap_bytes, self._model = folder, cap_bytes, model_digest.encode()
        self._segments: dict[int, _Segment] = {}
        """By number, oldest first. They hold every model's entries."""
        self._locations: dict[bytes, tuple[int, int]] = {}
        """The segment and the offset of each of this model's entries."""
        self._changed_keys: deque[bytes] = deque()
        self._oldest_fresh_segment = 0
        self._paused_until_s = self._next_warning_s = -math.inf

    def is_fresh(self, key: bytes) -> bool:
        """Whether the key is stored, and is not about to be deleted."""
        return self._locations.get(key, (-1, 0))[0] >= self._oldest_fresh_segment

    def refresh(self) -> dict[bytes, bool]:
        """Return whether each key is stored, for those that have changed since the last call."""
        try:
            with self._folder.open() as folder:
                self._scan(folder, is_locked=False)
                if self._used_bytes > self._cap_bytes:  # The cap has been lowered.
                    folder.lock()
                    self._make_room(folder, 0)
        except OSError as error:
            self.warn(f"cannot be read: {error.strerror}")
        keys = [self._changed_keys.popleft() for _ in range(len(self._changed_keys))]
        return {key: key in self._locations for key in keys}

    def append(self, payloads: dict[bytes, Bytes]) -> None:
        if time.monotonic() < self._paused_until_s:
            return
        headers = [Header.of(self._model, key, payload) for key, payload in payloads.items()]
        try:
            with self._folder.open() as folder:
                folder.lock()
                self._scan(folder, is_locked=True)
                for header in headers:
                    if not self.is_fresh(header.key):
                        self._write(folder, header, payloads[header.key])
        except OSError as error:
            self.warn(f"cannot be written: {error.strerror}")
            self._paused_until_s = time.monotonic() + _PAUSE_AFTER_FAILURE_S

    def read(self, keys: Sequence[bytes], payload_bytes: int) -> Bytes:
        """Return a row for each key, up to the first that is missing or bad."""
        payloads, count = np.empty((len(keys), payload_bytes), np.uint8), 0
        try:
            with self._folder.open() as folder:
                while count < len(keys) and self._read_one(folder, keys[count], payloads[count]):
                    count += 1
        except OSError as error:
            self.warn(f"cannot be read: {error.strerror}")
        return payloads[:count]

    def warn(self, problem: str) -> None:
        """A fault tends to repeat for every block, so it is logged only now and then."""
        if time.monotonic() >= self._next_warning_s:
            self._next_warning_s = time.monotonic() + _WARN_EVERY_S
            path = str(self._folder.path)
            _log.warning("The KV tier in %r %s. This costs only cache misses.", path, problem)

    @property
    def _used_bytes(self) -> int:
        return sum(each.size_bytes + _FILE_OVERHEAD_BYTES for each in self._segments.values())

    def _scan(self, folder: OpenFolder, is_locked: bool) -> None:
        sizes = folder.segment_sizes()
        for number in self._segments.keys() - sizes.keys():
            self._forget(number)
        self._segments = {number: self._segments.get(number) or _Segment() for number in sizes}
        newer_bytes, self._oldest_fresh_segment = sum(sizes.values()), 0
        for number, segment in self._segments.items():
            segment.size_bytes = sizes[number]
            newer_bytes -= segment.size_bytes
            if newer_bytes > self._cap_bytes * _FRESH_SHARE:
                self._oldest_fresh_segment = number + 1
            if segment.scanned_bytes != segment.size_bytes and not segment.is_broken:
                try:
                    self._scan_segment(folder, number, may_grow=not (is_locked or newer_bytes))
                except FileNotFoundError:
                    pass  # Another worker has just deleted it.
                except (BadRecord, OSError) as error:
                    segment.is_broken = True
                    self._warn_of_file(number, error)

    def _scan_segment(self, folder: OpenFolder, number: int, may_grow: bool) -> None:
        segment = self._segments[number]
        with folder.open(number, "rb") as file:
            while (offset := segment.scanned_bytes) + HEADER_BYTES <= segment.size_bytes:
                header = Header.decode(os.pread(file.fileno(), HEADER_BYTES, offset))
                if (end := offset + HEADER_BYTES + header.payload_bytes) > segment.size_bytes:
                    break
                self._add(number, header, end)
        if segment.scanned_bytes != segment.size_bytes and not may_grow:
            raise BadRecord("is half-written")

    def _add(self, number: int, header: Header, end: int) -> None:
        """Index a segment's next record."""
        segment = self._segments[number]
        if header.model == self._model:
            self._locations[header.key] = number, segment.scanned_bytes
            segment.keys.append(header.key)
            self._changed_keys.append(header.key)
        segment.scanned_bytes = end

    def _forget(self, number: int) -> None:
        for key in self._segments.pop(number).keys:
            self._drop(key, number)

    def _drop(self, key: bytes, number: int) -> None:
        if self._locations.get(key, (0, 0))[0] == number:  # Unless it has been rewritten since.
            self._locations.pop(key, None)
            self._changed_keys.append(key)

    def _make_room(self, folder: OpenFolder, size_bytes: int) -> None:
        while self._segments and self._used_bytes + size_bytes > self._cap_bytes:
            self._delete_oldest(folder)

    def _delete_oldest(self, folder: OpenFolder) -> None:
        folder.delete(oldest := next(iter(self._segments)))
        self._forget(oldest)

    def _write(self, folder: OpenFolder, header: Header, payload: Bytes) -> None:
        size_bytes = HEADER_BYTES + header.payload_bytes
        if size_bytes + _FILE_OVERHEAD_BYTES > self._cap_bytes:
            return self.warn(f"is capped below the size of one block, {size_bytes:,} bytes")
        self._make_room(folder, size_bytes + _FILE_OVERHEAD_BYTES)
        number = next(reversed(self._segments), 0)
        segment = self._segments.get(number)
        if not segment or segment.is_broken or segment.size_bytes > self._cap_bytes / _SEGMENTS:
            # The clock keeps a number from being used again after the folder has been emptied.
            number = max(number + 1, time.time_ns())
            segment = self._segments[number] = _Segment()
        try:
            with folder.open(number, "ab") as file:
                file.write(header.encode())
                file.write(payload.data)
        except OSError as error:
            if error.errno in DISK_FULL:  # The disk is a lower cap, so make room as for the cap.
                self._delete_oldest(folder)
            raise
        segment.size_bytes += size_bytes
        self._add(number, header, segment.size_bytes)

    def _read_one(self, folder: OpenFolder, key: bytes, payload: Bytes) -> bool:
        if not (location := self._locations.get(key)):
            return False
        (number, offset), header = location, bytearray(HEADER_BYTES)
        try:
            with folder.open(number, "rb") as file:
                read_bytes = os.preadv(file.fileno(), [header, payload.data], offset)
            is_whole = read_bytes == HEADER_BYTES + payload.nbytes
            if not is_whole or header != Header.of(self._model, key, payload).encode():
                raise BadRecord("has a corrupt block")
        except (BadRecord, OSError) as error:
            if not isinstance(error, FileNotFoundError):
                self._warn_of_file(number, error)
            self._drop(key, number)
            return False
        return True

    def _warn_of_file(self, number: int, error: Exception) -> None:
        fault = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        self.warn(f"has a file, {number}.kv, that {fault}")
