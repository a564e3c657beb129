"""Lets a test interfere with a prefill worker's KV frames, on any transport."""

import asyncio
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager
from unittest.mock import patch

from phasesplit.kv_transfer.frames import Kind, TransferError, decode_frame
from prefill_worker.sender import KvSender
from tests.support.cluster import event_loop, run


@contextmanager
def tampering(cluster, tamper, name="prefill-0"):
    """`tamper(frame, data, attempt_id)` returns what to send for a ROWS frame, and may await."""

    def new_sender(staging, fingerprint, sequence, progress, writer):
        if staging is target:
            writer = _TamperingWriter(writer, tamper, sequence.job.attempt_id)
        return KvSender(staging, fingerprint, sequence, progress, writer)

    target = cluster.workers[name].engine.staging
    with patch("prefill_worker.service.KvSender", new_sender):
        yield


class _TamperingWriter:
    def __init__(self, writer, tamper, attempt_id):
        self._writer, self._tamper, self._attempt_id = writer, tamper, attempt_id
        self._lock, self._is_aborted, self._pending = threading.Lock(), False, None

    def reserve(self, size_bytes):
        self._data = bytearray(size_bytes)
        return memoryview(self._data)

    def send(self):
        frame = decode_frame(data := bytes(self._data), self._attempt_id)
        for each in self._tampered(frame, data) if frame.kind == Kind.ROWS else [data]:
            self._writer.reserve(len(each))[:] = each
            self._writer.send()

    def abort(self):
        with self._lock:
            self._is_aborted = True
            if self._pending:
                self._pending.cancel()
        self._writer.abort()

    def _tampered(self, frame, data):
        with self._lock:
            if self._is_aborted:
                raise TransferError("aborted")
            work = self._tamper(frame, data, self._attempt_id)
            self._pending = asyncio.run_coroutine_threadsafe(work, event_loop())
        try:
            return self._pending.result()
        except CancelledError:
            raise TransferError("aborted") from None


class Pause:
    """A `tamper` that holds every ROWS frame until `resume` is called."""

    def __init__(self):
        self.held = 0
        self._resumed = asyncio.Event()

    async def __call__(self, frame, data, attempt_id):
        self.held += 1
        await self._resumed.wait()
        return [data]

    def resume(self):
        async def set_event():
            self._resumed.set()

        run(set_event())
