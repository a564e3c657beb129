"""Lays out a `QuantizedWeight` as `block_format` describes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from operator import itemgetter

import torch
from torch.nn import functional

from phasesplit.kernels.cpu.jit import Floats
from phasesplit.kernels.cpu.primitives import LANES
from phasesplit.kernels.cpu.products.block_format import (
    DOUBLED_FP4,
    MAX_BLOCK_SIZE,
    MIN_BLOCK_SIZE,
    STREAM_SETS,
    STREAMS,
    WHOLE_ROW_SHIFT,
    BlockFormat,
)
from phasesplit.kernels.cpu.tile import TILE_COLUMNS, TILE_PANELS
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

_VALUE_FACTORS = {CodeType.FP4: 2.0, CodeType.FP8: 2.0**-8}
"""The kernels read a code as its value times this, so its scale is divided by it."""
_OUTPUTS_AT_ONCE = 8 * TILE_COLUMNS
"""A matrix is rearranged in parts, so that it is never copied whole."""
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
    is_empty = not weight.codes.numel()  # A tensor-parallel rank may have none of a small matrix.
    if is_empty or block_size < MIN_BLOCK_SIZE or (code_type == CodeType.FP8 and has_offsets):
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


def write(
    weight: QuantizedWeight, form: BlockFormat, allocate: Callable[[int], torch.Tensor]
) -> tuple[torch.Tensor, int]:
    """Store a prepared weight in bytes from `allocate`. Return them, and the bytes in a stream."""
    if len(weight.shape) == 2:
        weight = weight.map(lambda each: each[None])
    (experts, outputs, inputs), groups = weight.shape, weight.scales.shape[-1]
    tiles, blocks = experts * -(-outputs // TILE_COLUMNS), -(-inputs // form.block_size)
    stream_bytes = form.stream_bytes(tiles * blocks)
    memory = allocate(STREAMS * stream_bytes + tiles * groups * form.header_bytes)
    streams = memory[: STREAMS * stream_bytes].view(STREAM_SETS, TILE_PANELS, stream_bytes)
    headers = memory[STREAMS * stream_bytes :].view(tiles, -1)
    tile = 0
    for expert, first in product(range(experts), range(0, outputs, _OUTPUTS_AT_ONCE)):
        part = weight.map(itemgetter((expert, slice(first, first + _OUTPUTS_AT_ONCE))))
        own_headers, runs = _headers(part, form), _runs(part.codes, form)
        headers[tile : tile + len(own_headers)] = own_headers
        for index in range(STREAM_SETS):
            first_run, stream_set = divmod(tile * blocks + index, STREAM_SETS)
            own, start = runs[:, index::STREAM_SETS], first_run * form.run_bytes
            streams[stream_set, :, start : start + own[0].numel()].view(own.shape).copy_(own)
        tile += len(own_headers)
    return memory, stream_bytes


def _headers(weight: QuantizedWeight, form: BlockFormat) -> torch.Tensor:
    """Return uint8 [tiles, bytes]."""
    numbers = torch.stack([each for each in (weight.scales, weight.offsets) if each is not None])
    numbers = functional.pad(numbers, (0, 0, 0, -weight.shape[0] % TILE_COLUMNS))
    by_tile = torch.unflatten(numbers.to(getattr(torch, form.scale_dtype)), 1, (-1, TILE_COLUMNS))
    return by_tile.permute(1, 3, 0, 2).contiguous().flatten(1).view(torch.uint8)


def _runs(codes: torch.Tensor, form: BlockFormat) -> torch.Tensor:
    """Return uint8 [panels in a tile, blocks of all the tiles, bytes]."""
    outputs, inputs = codes.shape
    padding = (0, -inputs % form.block_size, 0, -outputs % TILE_COLUMNS)
    codes = functional.pad(codes, padding).contiguous().view(torch.uint8)
    if form.code_type != CodeType.FP4:
        codes = codes + form.zero_point  # Wraps around.
    if form.quantizes_inputs:
        codes = codes.view(torch.int32)
    if form.code_bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    by_panel = codes.view(-1, TILE_PANELS, LANES, codes.shape[1]).permute(1, 0, 3, 2).contiguous()
    return by_panel.view(TILE_PANELS, -1).view(torch.uint8).view(TILE_PANELS, -1, form.run_bytes)


@functools.cache
def code_values(form: BlockFormat) -> Floats:
    """The number that the kernels read for each stored code."""
    if form.code_type == CodeType.FP4:
        return torch.tensor(DOUBLED_FP4).float().numpy()
    codes = torch.arange(1 << form.code_bits, dtype=torch.uint8)
    if form.code_type == CodeType.FP8:
        return (codes.view(torch.float8_e4m3fn).float() * _VALUE_FACTORS[CodeType.FP8]).numpy()
    return (codes - form.zero_point).view(torch.int8).float().numpy()
