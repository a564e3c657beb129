"""The GPU's peak bandwidth and arithmetic throughput, and the roofline time of a step."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import torch

from phasesplit.model.config import ModelConfig


class Limits(NamedTuple):
    bytes_per_s: float
    """Measured on a large copy, counting both bytes read and bytes written."""
    flop_per_s: float
    """Measured on a large bfloat16 matmul."""

    def min_step_s(self, config: ModelConfig, spans: Sequence[tuple[int, int]]) -> float:
        """Return the roofline time of a step whose sequences have these (cached, new) tokens."""
        head = config.vocab_size * config.hidden_size
        layers = config.active_parameters - head * (1 if config.tied_embeddings else 2)
        read_values, flop = layers + head, 0.0
        for cached, new in spans:
            flop += 2 * (layers * new + head)
            for window in config.windows:
                seen = [min(cached + each + 1, window or cached + new) for each in range(new)]
                read_values += 2 * config.kv_heads * config.head_size * seen[-1]
                flop += 4 * config.heads * config.head_size * sum(seen)
        return max(2 * read_values / self.bytes_per_s, flop / self.flop_per_s)


def measure_limits(device: str) -> Limits:
    side = 512 if device == "cpu" else 8192
    a, b, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source = torch.randn(16, side, side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    copy_s = _seconds(lambda: target.copy_(source))
    product_s = _seconds(lambda: torch.mm(a, b, out=out))
    return Limits(2 * source.nbytes / copy_s, 2 * side**3 / product_s)


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    samples = []
    for _ in range(5):
        began_s = time.perf_counter()
        results = [work() for _ in range(20)]
        results[-1].flatten()[0].item()  # Waits for the device.
        samples.append((time.perf_counter() - began_s) / 20)
    return median(samples)
