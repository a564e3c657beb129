"""What each worker asks Ray for, and which device it then uses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from phasesplit.core.errors import StartupError

Resources = Mapping[str, float]

LABEL_AMOUNT = 0.001
"""A pool's resource only marks its nodes. GPUs and CPUs decide how many workers fit."""


@dataclass(frozen=True)
class Seat:
    device: str
    gpus: float = 0
    cpus: int = 0
    memory_share: float = 1.0
    labels: Resources = field(default_factory=dict)


def embedded_seats(workers: int, gpus: int, device: str) -> list[Seat]:
    """On one machine. If there are too few GPUs, as few workers as possible share one."""
    if device == "cuda" and not gpus:
        raise StartupError(
            "--device cuda needs a GPU, and Ray sees none. "
            "Check the NVIDIA driver with `nvidia-smi`, or pass --device cpu."
        )
    if not _wants_gpu(device, gpus > 0):
        return [Seat("cpu" if device == "auto" else device, memory_share=1 / workers)] * workers
    most = math.ceil(workers / gpus)
    alone = workers if most == 1 else (gpus * most - workers) // (most - 1)
    # Ray counts in ten-thousandths, and rounding up would leave the last worker out.
    shared = Seat("cuda", gpus=10_000 // most / 10_000, memory_share=1 / most)
    return [shared] * (workers - alone) + [Seat("cuda", gpus=1)] * alone


def cluster_seat(label: str | None, nodes: Sequence[Resources], device: str) -> Seat:
    """On the nodes that have the pool's label. GPUs are never shared."""
    labels = {label: LABEL_AMOUNT} if label else {}
    pool = [node for node in nodes if not label or node.get(label)]
    if _wants_gpu(device, any(node.get("GPU") for node in pool)):
        return Seat("cuda", gpus=1, cpus=1, labels=labels)
    return Seat("cpu" if device == "auto" else device, cpus=1, labels=labels)


def _wants_gpu(device: str, has_gpus: bool) -> bool:
    return device == "cuda" or (device == "auto" and has_gpus)
