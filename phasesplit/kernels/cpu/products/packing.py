"""Packs weights into strips of output columns, so that a product reads memory sequentially."""

import contextlib
import mmap
from dataclasses import dataclass

import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats, Stored, as_stored
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, TILE_COLUMNS
from phasesplit.kernels.quantized_weight import Weight, dequantize

_REGION_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    strips: Stored
    """[strips, steps, outputs per strip, depths per word], padded to whole tiles.

    The matrices of a layer's experts follow one another, each padded by itself.
    """
    outputs: int
    inputs: int
    padded_inputs: int
    bias: Floats | None


class Packer:
    """Packs matrices back to back in huge pages, because every step reads all of them."""

    def __init__(self, dtype: torch.dtype, depth_multiple: int = 1) -> None:
        self._depth_multiple = depth_multiple
        self._dtype = dtype
        self._unused = torch.empty(0, dtype=self._dtype)

    def pack(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        """`weight` is [outputs, inputs], or [experts, outputs, inputs]."""
        weight = dequantize(weight)
        outputs, inputs = weight.shape[-2:]
        depths = 4 // self._dtype.itemsize
        padding = (0, -inputs % max(depths, self._depth_multiple), 0, -outputs % TILE_COLUMNS)
        if any(padding):
            weight = functional.pad(weight, padding)
        weight = weight.flatten(end_dim=-2)
        source = weight.reshape(-1, STRIP_COLUMNS, weight.shape[1] // depths, depths)
        source = source.transpose(1, 2)
        strips = as_stored(self._allocate(source.shape).copy_(source))
        offsets = None if bias is None else bias.to(torch.float32, copy=True).contiguous().numpy()
        return PackedMatrix(strips, outputs, inputs, weight.shape[1], offsets)

    def _allocate(self, shape: torch.Size) -> torch.Tensor:
        elements = shape.numel()
        if elements > len(self._unused):
            size_bytes = max(_REGION_BYTES, elements * self._dtype.itemsize)
            region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # Linux may be built without huge pages.
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(region, dtype=self._dtype)
        taken, self._unused = self._unused[:elements], self._unused[elements:]
        return taken.view(shape)
