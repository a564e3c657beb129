"""The Ray resources that each actor requests, and the device that it then uses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from phasesplit.core.errors import StartupError

Resources = Mapping[str, float]

NICENESS_VARIABLE = "RAY_worker_niceness"
"""By default Ray lowers its actors' priority so far that any busy process starves them."""
MARKER_AMOUNT = 0.001
"""How much of a pool's custom resource a worker requests.

It is tiny because the resource only selects nodes. GPUs and CPUs limit how many workers fit.
"""


@dataclass(frozen=True)
class ActorResources:
    device: str
    gpus: float = 0
    cpus: int = 0
    memory_share: float = 1.0
    """The fraction of the device's memory that the worker may use."""
    custom: Resources = field(default_factory=dict)
    """Ray custom resources, which select the nodes that the actor may run on."""

    def describe(self) -> str:
        counts = {"GPU": self.gpus, "CPU": self.cpus}
        return " and ".join(f"{n:g} {name}{'s' * (n != 1)}" for name, n in counts.items() if n)


def embedded_resources(
    workers: int, gpus: int, device: str, sharded: Sequence[int] = ()
) -> list[ActorResources]:
    """Divide one machine among its workers. Those with the smallest share come first.

    With more workers than GPUs, as few workers as possible share. For example, 3 workers on 2 GPUs
    get 0.5, 0.5 and 1. `sharded` has the degree of each of the workers that is tensor-parallel.
    Those never share a GPU, and on GPUs they are left out of the result.
    """
    if device == "cuda" and not gpus:
        raise StartupError(
            "--device cuda needs a GPU, and Ray sees none. "
            "Check the NVIDIA driver with `nvidia-smi`, or pass --device cpu."
        )
    if not _wants_gpu(device, gpus > 0):
        device = "cpu" if device == "auto" else device
        return [ActorResources(device, memory_share=1 / workers)] * workers
    if (needed := sum(sharded) + (workers > len(sharded))) > gpus:
        raise StartupError(
            f"These workers need {needed} GPUs, and this machine has {gpus}. A tensor-parallel "
            "worker needs a GPU for each rank. Use fewer workers or a lower degree."
        )
    workers, gpus = workers - len(sharded), gpus - sum(sharded)
    if not workers:
        return [ActorResources("cuda", gpus=1)]
    per_gpu = math.ceil(workers / gpus)
    unshared = workers if per_gpu == 1 else (gpus * per_gpu - workers) // (per_gpu - 1)
    # Ray counts in units of 1/10,000. Round down, or the last worker would not fit.
    shared = ActorResources("cuda", gpus=10_000 // per_gpu / 10_000, memory_share=1 / per_gpu)
    return [shared] * (workers - unshared) + [ActorResources("cuda", gpus=1)] * unshared


def cluster_resources(
    marker: str | None, nodes: Sequence[Resources], device: str, ranks: int = 1
) -> ActorResources:
    """Return a worker's resources on the nodes that have `marker`. GPUs are never shared."""
    custom = {marker: MARKER_AMOUNT} if marker else {}
    pool = [node for node in nodes if not marker or node.get(marker)]
    if _wants_gpu(device, any(node.get("GPU") for node in pool)):
        needs = ActorResources("cuda", gpus=ranks, cpus=ranks, custom=custom)
    else:
        needs = ActorResources("cpu" if device == "auto" else device, cpus=ranks, custom=custom)
    sizes = [ActorResources(device, node.get("GPU", 0), int(node.get("CPU", 0))) for node in pool]
    fits = any(size.gpus >= needs.gpus and size.cpus >= needs.cpus for size in sizes)
    if ranks > 1 and sizes and not fits:
        largest = max(sizes, key=lambda size: (size.gpus, size.cpus)).describe()
        where = f" with the resource {marker!r}" if marker else ""
        raise StartupError(
            f"needs {needs.describe()} on one node for its {ranks} ranks, and the largest "
            f"node{where} has {largest}. Lower the tensor-parallel degree, or use larger nodes."
        )
    return needs


def _wants_gpu(device: str, has_gpus: bool) -> bool:
    return device == "cuda" or (device == "auto" and has_gpus)
