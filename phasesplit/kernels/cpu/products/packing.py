"""Packs weights into strips of output columns, so that a product reads memory sequentially."""

import contextlib
import math
import mmap
from dataclasses import dataclass
from itertools import product
from operator import itemgetter

import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats, Ints, Stored, as_stored
from phasesplit.kernels.cpu.products import quantized_packing
from phasesplit.kernels.cpu.products.block_format import BlockFormat
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, TILE_COLUMNS
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight, dequantize

_REGION_BYTES = 256 << 20
_TILES_AT_ONCE = 8
"""A quantized matrix is rearranged in parts, which stay in the processor's cache."""


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    strips: Stored
    """[strips, steps, outputs per strip, depths per word], or [tiles, bytes] if quantized.

    Outputs are padded to whole tiles. The matrices of a layer's experts follow one another, each
    padded by itself.
    """
    outputs: int
    inputs: int
    padded_inputs: int
    bias: Floats | None
    format: BlockFormat | None = None
    input_order: Ints | None = None
    """The input that each depth multiplies, if they are out of order."""


class Packer:
    """Packs matrices back to back in huge pages, because every step reads all of them."""

    def __init__(self, dtype: torch.dtype, depth_multiple: int = 1) -> None:
        self._depth_multiple = depth_multiple
        self._dtype = dtype
        self._unused = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Weight, bias: torch.Tensor | None) -> PackedMatrix:
        """`weight` is [outputs, inputs], or [experts, outputs, inputs]."""
        floats = None if bias is None else bias.to(torch.float32, copy=True).contiguous().numpy()
        if isinstance(weight, QuantizedWeight) and (prepared := quantized_packing.prepare(weight)):
            return self._pack_quantized(*prepared, floats)
        return self._pack_floats(dequantize(weight), floats)

    def _pack_floats(self, weight: torch.Tensor, bias: Floats | None) -> PackedMatrix:
        (outputs, inputs), depths = weight.shape[-2:], 4 // self._dtype.itemsize
        padding = (0, -inputs % max(depths, self._depth_multiple), 0, -outputs % TILE_COLUMNS)
        if any(padding):
            weight = functional.pad(weight, padding)
        source = weight.reshape(-1, STRIP_COLUMNS, weight.shape[-1] // depths, depths)
        source = source.transpose(1, 2)
        strips = self._allocate(source.numel() * self._dtype.itemsize).view(self._dtype)
        strips = strips.view(source.shape).copy_(source)
        return PackedMatrix(as_stored(strips), outputs, inputs, weight.shape[-1], bias)

    def _pack_quantized(
        self, weight: QuantizedWeight, form: BlockFormat, bias: Floats | None
    ) -> PackedMatrix:
        if len(weight.shape) == 2:
            weight = weight.map(lambda each: each[None])
        experts, outputs, inputs = weight.shape
        shape = (experts, -(-outputs // TILE_COLUMNS), form.tile_bytes(inputs))
        tiles = self._allocate(math.prod(shape)).view(shape)
        for expert, first in product(range(experts), range(0, shape[1], _TILES_AT_ONCE)):
            rows = slice(first * TILE_COLUMNS, (first + _TILES_AT_ONCE) * TILE_COLUMNS)
            part = weight.map(itemgetter((expert, rows)))
            quantized_packing.write_tiles(part, form, tiles[expert, first : first + _TILES_AT_ONCE])
        order = None if weight.input_order is None else weight.input_order.int().numpy().copy()
        padded_inputs = inputs + -inputs % form.block_size
        strips = tiles.flatten(end_dim=1).numpy()
        return PackedMatrix(strips, outputs, inputs, padded_inputs, bias, form, order)

    def _allocate(self, size_bytes: int) -> torch.Tensor:
        if size_bytes > len(self._unused):
            region = mmap.mmap(-1, max(_REGION_BYTES, size_bytes), flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # Linux may be built without huge pages.
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._unused = self._unused[:size_bytes], self._unused[size_bytes:]
        return taken
