"""What each worker asks Ray for, and which device it then uses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from phasesplit.core.errors import StartupError

Resources = Mapping[str, float]

MARKER_AMOUNT = 0.001
"""A pool's resource only marks its nodes. GPUs and CPUs decide how many workers fit."""


@dataclass(frozen=True)
class ActorResources:
    device: str
    gpus: float = 0
    cpus: int = 0
    memory_share: float = 1.0
    custom: Resources = field(default_factory=dict)


def embedded_resources(workers: int, gpus: int, device: str) -> list[ActorResources]:
    """On one machine. If there are too few GPUs, as few workers as possible share one."""
    if device == "cuda" and not gpus:
        raise StartupError(
            "--device cuda needs a GPU, and Ray sees none. "
            "Check the NVIDIA driver with `nvidia-smi`, or pass --device cpu."
        )
    if not _wants_gpu(device, gpus > 0):
        device = "cpu" if device == "auto" else device
        return [ActorResources(device, memory_share=1 / workers)] * workers
    per_gpu = math.ceil(workers / gpus)
    unshared = workers if per_gpu == 1 else (gpus * per_gpu - workers) // (per_gpu - 1)
    # Ray counts in ten-thousandths, and rounding up would leave the last worker out.
    shared = ActorResources("cuda", gpus=10_000 // per_gpu / 10_000, memory_share=1 / per_gpu)
    return [shared] * (workers - unshared) + [ActorResources("cuda", gpus=1)] * unshared


def cluster_resources(
    marker: str | None, nodes: Sequence[Resources], device: str
) -> ActorResources:
    """On the nodes that have the pool's label. GPUs are never shared."""
    custom = {marker: MARKER_AMOUNT} if marker else {}
    pool = [node for node in nodes if not marker or node.get(marker)]
    if _wants_gpu(device, any(node.get("GPU") for node in pool)):
        return ActorResources("cuda", gpus=1, cpus=1, custom=custom)
    return ActorResources("cpu" if device == "auto" else device, cpus=1, custom=custom)


def _wants_gpu(device: str, has_gpus: bool) -> bool:
    return device == "cuda" or (device == "auto" and has_gpus)
