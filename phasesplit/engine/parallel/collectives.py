"""Collectives through `torch.distributed`: NCCL between GPUs, and otherwise gloo."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional

from phasesplit.core.sharding import Shard


class TorchCollectives:
    """Collectives on torch's default process group, of which a process has only one."""

    is_exact = False

    def __init__(self, shard: Shard, device: torch.device, use_nccl: bool, store_path: str) -> None:
        """This waits for every rank. They find each other through the file at `store_path`."""
        self.shard = shard
        # All ranks are on this host, so nothing should listen on another interface.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        distributed.init_process_group(
            "nccl" if use_nccl else "gloo",
            store=distributed.FileStore(store_path, shard.degree),  # type: ignore[attr-defined]
            rank=shard.rank,
            world_size=shard.degree,
            # With a device, NCCL connects now. It cannot do so while a CUDA graph is captured.
            device_id=device if use_nccl else None,
        )

    def all_gather(self, x: Tensor, parts: Sequence[range], in_place: bool = False) -> Tensor:
        if not len(x):  # A step may sample no row.
            return x.new_empty(0, parts[-1].stop)
        width = max(map(len, parts))  # Every rank must send the same shape.
        padded = functional.pad(x, (0, width - x.shape[1])) if x.shape[1] < width else x
        gathered = [x.new_empty(len(x), width) for _ in parts]
        distributed.all_gather(gathered, padded.contiguous())
        by_rank = zip(gathered, parts, strict=True)
        return torch.cat([columns[:, : len(part)] for columns, part in by_rank], dim=1)

    def all_reduce(self, x: Tensor) -> Tensor:
        distributed.all_reduce(x)
        return x

    def release(self) -> None:
        """gloo fails a collective by itself when a rank exits, and NCCL cannot be released."""
