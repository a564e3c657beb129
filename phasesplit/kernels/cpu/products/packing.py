"""Packs weights into strips of output columns, so that a product reads memory sequentially."""

import contextlib
import mmap
from dataclasses import dataclass

import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats, Ints, Stored, as_stored
from phasesplit.kernels.cpu.products import quantized_packing
from phasesplit.kernels.cpu.products.block_format import BlockFormat
from phasesplit.kernels.cpu.tile import STRIP_COLUMNS, TILE_COLUMNS
from phasesplit.kernels.quantized_weight import QuantizedWeight, Weight, dequantize

_REGION_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    strips: Stored
    """[strips, steps, outputs per strip, depths per word], or the bytes of `format`.

    Outputs are padded to whole tiles. The matrices of a layer's experts follow one another, each
    padded by itself.
    """
    stride: int
    """The steps in a strip, or the bytes in a stream if there is a `format`."""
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
        return PackedMatrix(
            as_stored(strips), source.shape[1], outputs, inputs, weight.shape[-1], bias
        )

    def _pack_quantized(
        self, weight: QuantizedWeight, form: BlockFormat, bias: Floats | None
    ) -> PackedMatrix:
        strips, stream_bytes = quantized_packing.write(weight, form, self._allocate)
        outputs, inputs = weight.shape[-2:]
        order = None if weight.input_order is None else weight.input_order.int().numpy().copy()
        sizes = stream_bytes, outputs, inputs, inputs + -inputs % form.block_size
        return PackedMatrix(strips.numpy(), *sizes, bias, form, order)

    def _allocate(self, size_bytes: int) -> torch.Tensor:
        if size_bytes > len(self._unused):
            region = mmap.mmap(-1, max(_REGION_BYTES, size_bytes), flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # Linux may be built without huge pages.
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._unused = self._unused[:size_bytes], self._unused[size_bytes:]
        return taken
