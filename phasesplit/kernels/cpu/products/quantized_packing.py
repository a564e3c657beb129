"""Lays out a `QuantizedWeight` as `block_format` describes."""

import functools
import math
from dataclasses import replace

import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats
from phasesplit.kernels.cpu.products.block_format import (
    DOUBLED_FP4,
    MAX_BLOCK_SIZE,
    MIN_BLOCK_SIZE,
    WHOLE_ROW_SHIFT,
    BlockFormat,
)
from phasesplit.kernels.cpu.tile import TILE_COLUMNS
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

_VALUE_FACTORS = {CodeType.FP4: 2.0, CodeType.FP8: 2.0**-8}
"""The kernels read a code as its value times this, so its scale is divided by it."""
_MIN_SCALE = 2.0**-100
"""Smaller scales become 0, because arithmetic on subnormal numbers is slow."""


def prepare(weight: QuantizedWeight) -> tuple[QuantizedWeight, BlockFormat] | None:
    """Return the weight with the groups and scales to store, or None if no kernel can take it."""
    code_type, has_offsets = weight.code_type, weight.offsets is not None
    largest_block = MAX_BLOCK_SIZE // 2 if code_type == CodeType.FP4 else MAX_BLOCK_SIZE
    block_size, group_shift = largest_block, WHOLE_ROW_SHIFT
    if weight.scales.shape[-1] > 1:
        group_size = math.gcd(weight.group_size, 1 << WHOLE_ROW_SHIFT)
        block_size = min(group_size, largest_block)
        group_shift = (group_size // block_size).bit_length() - 1
        weight = weight.with_group_size(group_size)
    if block_size < MIN_BLOCK_SIZE or (code_type == CodeType.FP8 and has_offsets):
        return None

    scales = weight.scales / _VALUE_FACTORS.get(code_type, 1.0)
    scales[scales.abs() < _MIN_SCALE] = 0
    scales.view(torch.int32).bitwise_and_(~3)  # See `VnniDot`.
    numbers = [scales] if weight.offsets is None else [scales, weight.offsets]
    scale_dtype = next(
        (
            name
            for name in ("bfloat16", "float16")
            if all(each.to(getattr(torch, name)).float().equal(each) for each in numbers)
        ),
        "float32",
    )
    form = BlockFormat(code_type, block_size, group_shift, scale_dtype, has_offsets)
    return replace(weight, scales=scales), form


def write_tiles(weight: QuantizedWeight, form: BlockFormat, tiles: torch.Tensor) -> None:
    """Store a prepared [outputs, inputs] weight in uint8 [tiles, bytes in a tile]."""
    (outputs, inputs), groups = weight.shape, weight.scales.shape[-1]
    group_size = min(form.group_size, inputs + -inputs % form.block_size)

    def by_tile(tensor: torch.Tensor, width: int) -> torch.Tensor:
        """Pad with zeros, and return [tiles, groups, outputs in a tile, a group's width]."""
        padding = (0, groups * width - tensor.shape[1], 0, -outputs % TILE_COLUMNS)
        padded = functional.pad(tensor, padding) if any(padding) else tensor
        return padded.reshape(-1, TILE_COLUMNS, groups, width).transpose(1, 2)

    codes = by_tile(weight.codes.view(torch.uint8), group_size)
    if form.code_type != CodeType.FP4:
        codes = codes + form.zero_point  # Wraps around.
    codes = codes.contiguous()
    if form.code_bits == 4:
        words = codes.view(torch.int32)
        codes = words[..., 0::2] | words[..., 1::2] << 4
    elif form.depths_in_step == 4:
        codes = codes.view(torch.int32)
    numbers = [each for each in (weight.scales, weight.offsets) if each is not None]
    parts = [by_tile(each, 1).to(getattr(torch, form.scale_dtype)) for each in numbers] + [codes]
    stored = torch.cat([part.mT.contiguous().flatten(2).view(torch.uint8) for part in parts], 2)
    tiles.copy_(stored.flatten(1)[:, : tiles.shape[1]])  # The last group may have fewer blocks.


@functools.cache
def code_values(form: BlockFormat) -> Floats:
    """The number that the kernels read for each stored code."""
    if form.code_type == CodeType.FP4:
        return torch.tensor(DOUBLED_FP4).float().numpy()
    codes = torch.arange(1 << form.code_bits, dtype=torch.uint8)
    if form.code_type == CodeType.FP8:
        return (codes.view(torch.float8_e4m3fn).float() * _VALUE_FACTORS[CodeType.FP8]).numpy()
    return (codes - form.zero_point).view(torch.int8).float().numpy()
