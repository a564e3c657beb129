"""The KV hand-off between two workers on each transport, against plain TCP."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.support.processes import running
from benchmarks.support.tables import table
from benchmarks.support.transfer import HandOff, grpc_bytes_per_s, linked, tcp_bytes_per_s

_TRANSPORTS = {
    "gRPC": (),
    "Direct, sockets": ("--kv-transport", "direct", "--separate-hosts"),
    "Direct, shared memory": ("--kv-transport", "direct"),
}
_PROMPT_TOKENS = 2048
_ROUND_BYTES = 10**9


class _Pair(NamedTuple):
    hand_off: HandOff
    probe_folders: list[Path]
    """The sender's and the receiver's."""

    def beside(self, probe: str, sides: list[Path]) -> tuple[float, float]:
        """Return the rate of transfers beside a probe, and the probe's worst result."""
        for folder in sides:
            (folder / probe).touch()
        time.sleep(0.03)
        rate = self.hand_off.bytes_per_s(3 * _ROUND_BYTES)
        results = [folder / f"{probe}.result" for folder in sides]
        for folder in sides:
            (folder / probe).unlink()
        while not all(map(Path.exists, results)):
            time.sleep(0.01)
        return rate, max(float(each.read_text()) for each in results)


@contextmanager
def _two_workers(model: str, flags: tuple[str, ...]) -> Iterator[_Pair]:
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        folders = [Path(stack.enter_context(TemporaryDirectory())) for _ in range(2)]
        launcher = (sys.executable, "-m", "benchmarks.support.probed_worker")
        arguments = ("worker", model, "--device", "cpu", "--dtype", "bfloat16", *flags)
        starts = [running(*arguments, launcher=(*launcher, str(each))) for each in folders]
        workers = list(pool.map(stack.enter_context, starts))
        prefill, decode = (stack.enter_context(linked(worker.grpc)) for worker in workers)
        yield _Pair(HandOff(prefill, decode, _PROMPT_TOKENS), folders)


def _against_tcp(
    rate_of: Callable[[int], float], kv_bytes: int, rounds: int
) -> tuple[str, str, str]:
    """Measure a rate and plain TCP in turn. Return their medians, and that of their ratio."""
    samples = [
        (rate_of(_ROUND_BYTES), tcp_bytes_per_s(_ROUND_BYTES, kv_bytes)) for _ in range(3 * rounds)
    ]
    ratios = [ours / tcp for ours, tcp in samples]
    ours, tcp = (f"{median(each) / 1e9:.2f}" for each in zip(*samples, strict=True))
    return ours, tcp, f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def compare_transports(model: str, rounds: int) -> str:
    rows = [
        ("Transport", "GB/s", "Plain TCP", "Ratio (range)", "GIL held", "Beside a busy thread"),
    ]
    for name, flags in _TRANSPORTS.items():
        with _two_workers(model, flags) as pair:
            hand_off = pair.hand_off
            compared = _against_tcp(hand_off.bytes_per_s, hand_off.kv_bytes, rounds)
            _, held = pair.beside("sampling", pair.probe_folders)
            busy_rate, blocked = pair.beside("spinning", pair.probe_folders[1:])
        busy = f"{busy_rate / 1e9:.2f} GB/s, thread blocked {blocked:.0%}"
        rows.append((name, *compared, f"{held:.0%}", busy))
    bare = _against_tcp(grpc_bytes_per_s, hand_off.kv_bytes, rounds)
    rows.append(("Bare gRPC, with no KV work", *bare, "", ""))
    return f"KV hand-off of {hand_off.kv_bytes / 1e6:.0f} MB\n{table(rows)}"
