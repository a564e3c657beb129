"""Watches a server from outside: the ITL of a live stream, and a process's peak memory."""

import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.support.processes import peak_bytes
from phasesplit import Client

_STREAM_TOKENS = 100_000
_SETTLE_TOKENS = 20
_STALL_S = 60
_SAMPLE_S = 0.05


class LiveStream:
    """Reads a stream in a process of its own, so that the sender's GIL adds nothing to its ITL."""

    def __init__(self, address: str, api_key: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_read, args=(address, api_key, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def start(self) -> None:
        """Open a new stream, and wait until it is decoding."""
        self._ask()

    def stop(self) -> float:
        """Cancel the stream, and return its worst ITL in seconds."""
        return self._ask()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self) -> float:
        self._pipe.send(None)
        if not self._pipe.poll(_STALL_S):
            raise TimeoutError(f"The live stream got no token in {_STALL_S} s.")
        return float(self._pipe.recv())


def _read(address: str, api_key: str, pipe: Connection) -> None:
    with Client(address, api_key=api_key) as client:
        while True:
            pipe.recv()
            with client.stream("Hello", max_tokens=_STREAM_TOKENS, ignore_eos=True) as stream:
                for _ in range(_SETTLE_TOKENS):
                    next(stream)
                pipe.send(0)
                worst_s, last_s = 0.0, time.perf_counter()
                for _ in stream:
                    now_s = time.perf_counter()
                    worst_s, last_s = max(worst_s, now_s - last_s), now_s
                    if pipe.poll():
                        break
            pipe.recv()
            pipe.send(worst_s)


@dataclass
class MemoryGrowth:
    own_bytes: int = 0
    """Of the process's RSS. The kernel tracks this peak, so it is exact."""
    with_children_bytes: int = 0
    """Of the PSS of the process and its descendants, sampled."""


class MemoryProbe:
    """Measures growth since the probe was made, so memory that is never returned still counts."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._idle_rss_bytes = self._process.memory_info().rss
        self.idle_pss_bytes = self._pss_bytes()

    @contextmanager
    def peak_growth(self) -> Iterator[MemoryGrowth]:
        """The result is complete once the `with` has ended."""
        growth, done = MemoryGrowth(), threading.Event()

        def sample() -> None:
            grown_bytes = self._pss_bytes() - self.idle_pss_bytes
            growth.with_children_bytes = max(growth.with_children_bytes, grown_bytes)

        def sample_until_done() -> None:
            while not done.wait(_SAMPLE_S):
                sample()

        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # Resets the peak RSS.
        sampler = threading.Thread(target=sample_until_done)
        sampler.start()
        try:
            yield growth
        finally:
            done.set()
            sampler.join()
        sample()
        growth.own_bytes = max(0, peak_bytes(self._process.pid) - self._idle_rss_bytes)
        # Sampling can miss a short peak.
        growth.with_children_bytes = max(growth.with_children_bytes, growth.own_bytes)

    def _pss_bytes(self) -> int:
        total_bytes = 0
        for process in (self._process, *self._process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total_bytes += process.memory_full_info().pss
        return total_bytes
