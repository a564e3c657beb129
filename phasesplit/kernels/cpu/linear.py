"""Matrix products against weights that were packed into panels when they were loaded."""

import contextlib
import mmap
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats, Ints, Stored, as_stored, kernel, parallel_kernel
from phasesplit.kernels.cpu.primitives import LANES, at, put, widen
from phasesplit.kernels.cpu.tile import TILE_PANELS, TILE_ROWS, multiply_packed

# The rows that stay in cache while the weights pass by once.
_BLOCK_ROWS = 16 * TILE_ROWS
_REGION_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    panels: Stored
    """[outputs / 16, steps, 16, the depths in a 32-bit word], padded with zeros."""
    outputs: int
    inputs: int
    padded_inputs: int
    bias: Floats | None


class Packer:
    """Lays matrices end to end in huge pages, since every step reads them all."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._unused = torch.empty(0, dtype=dtype)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> PackedMatrix:
        outputs, inputs = weight.shape
        depths = 4 // self._dtype.itemsize
        if outputs % LANES or inputs % depths:
            weight = functional.pad(weight, (0, -inputs % depths, 0, -outputs % LANES))
        source = weight.unflatten(1, (-1, depths)).unflatten(0, (-1, LANES)).transpose(1, 2)
        panels = self._allocate(source.numel()).view(source.shape).copy_(source)
        offsets = None if bias is None else bias.to(torch.float32, copy=True).numpy()
        return PackedMatrix(as_stored(panels), outputs, inputs, weight.shape[1], offsets)

    def _allocate(self, elements: int) -> torch.Tensor:
        if elements > len(self._unused):
            size_bytes = max(_REGION_BYTES, elements * self._dtype.itemsize)
            region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # Some kernels are built without them.
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(region, dtype=self._dtype)
        taken, self._unused = self._unused[:elements], self._unused[elements:]
        return taken


@kernel
def multiply(x: Stored, weights: Stored, out: Floats, part: int, parts: int) -> None:
    """Compute one of `parts` shares of the columns of out = x W."""
    rows, inputs = x.shape
    panels, steps = weights.shape[:2]
    outputs, panel_size = panels * LANES, inputs * LANES
    groups = -(-panels // TILE_PANELS)
    for block in range(0, rows, _BLOCK_ROWS):
        block_end = min(block + _BLOCK_ROWS, rows)
        for group in range(groups * part // parts, groups * (part + 1) // parts):
            panel = group * TILE_PANELS
            for row in range(block, block_end, TILE_ROWS):
                multiply_packed(
                    at(out, row * outputs + panel * LANES),
                    outputs,
                    at(x, row * inputs),
                    inputs,
                    min(TILE_ROWS, block_end - row),
                    at(weights, panel * panel_size),
                    min(TILE_PANELS, panels - panel),
                    steps,
                    TILE_PANELS * panel_size,
                )


@parallel_kernel
def multiply_in_parallel(x: Stored, weights: Stored, out: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        multiply(x, weights, out, numba.int64(part), parts)


@kernel
def round_to_bfloat16(x: Floats) -> Stored:
    out = np.empty(x.shape, np.uint16)
    source, target = at(x, 0), at(out, 0)
    for index in range(x.size):
        put(target, index, source[index])
    return out


@kernel
def unpack_rows(row_ids: Ints, weights: Stored, inputs: int) -> Floats:
    """Read rows of the original matrix, so that tied embeddings need no second copy."""
    out = np.empty((len(row_ids), inputs), np.float32)
    depths = weights.shape[3]
    for index, row in enumerate(row_ids):
        for column in range(inputs):
            stored = weights[row // LANES, column // depths, row % LANES, column % depths]
            out[index, column] = widen(stored)
    return out
