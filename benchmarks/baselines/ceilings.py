"""Peak memory bandwidth, and one core's bfloat16 arithmetic throughput."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit.kernels.cpu.jit import HAS_BF16_DOT

_MEMORY_BYTES = 1 << 30
_LINE_WORDS = 8


@numba.njit(nogil=True)
def _touch_every_line(streams: np.ndarray) -> int:
    total = 0
    for word in range(0, streams.shape[1], _LINE_WORDS):
        for stream in range(len(streams)):
            total += streams[stream, word]
    return total


def read_bytes_per_s(threads: int = 1) -> float:
    """Take the best of several numbers of parallel streams: one alone cannot saturate memory."""
    memory = np.ones(_MEMORY_BYTES // 8, np.int64)  # NumPy asks for huge pages.
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for count in (1, 2, 3, 4, 6, 8, 12):
            total = 4099 * count * threads
            parts = memory[: len(memory) // total * total].reshape(threads, count, -1)
            took_s = timeit.repeat(
                lambda own=parts: list(pool.map(_touch_every_line, own)), number=1, repeat=5
            )
            rates.append(parts.nbytes / min(took_s))
    return max(rates)


def flop_per_s() -> float:
    """Take the faster of torch's matmul and phasesplit's, on matrices that fit the core's cache."""
    rows, size = 96, 512
    kernels, x = CpuKernels(torch.bfloat16), torch.randn(rows, size)
    packed = kernels.pack(torch.randn(size, size), None)
    large = torch.randn(1024, 1024, dtype=torch.bfloat16 if HAS_BF16_DOT else torch.float32)
    ours_s = min(timeit.repeat(lambda: kernels.linear(x.numpy(), packed), number=20, repeat=20))
    torchs_s = min(timeit.repeat(lambda: large @ large, number=1, repeat=5))
    return max(20 * 2 * rows * size**2 / ours_s, 2 * 1024**3 / torchs_s)
