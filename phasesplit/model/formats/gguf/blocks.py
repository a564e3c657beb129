"""Unpacks ggml's quantized blocks into a `QuantizedWeight`, without requantizing.

A block has 32 weights, or 256 in the K-quants, whose groups have small integer scales that one
float16 multiplies. Each function here takes [blocks, bytes] and follows that type's C struct.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

Array = NDArray[Any]

_CHUNK_WEIGHTS = 2**20
"""Unpacked at a time, so that the temporary arrays stay small."""


class _Unpacked(NamedTuple):
    codes: Array
    scales: Array
    offsets: Array | None = None


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Split bytes into fields. Each `run` bytes give their lowest fields, then the next, and on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = packed.reshape(len(packed), -1, 1, run) >> shifts
    return (shifted & np.uint8(2**bits - 1)).view(np.int8).reshape(len(packed), -1)


def _five_bits(packed: Array) -> Array:
    high = np.unpackbits(packed[:, :4], axis=1, bitorder="little").view(np.int8)
    codes: Array = _fields(packed[:, 4:], 4, 16) | high << 4
    return codes


def _centered(middle: int, codes: Array, scales: Array, offsets: Array) -> _Unpacked:
    """Move unsigned codes down by `middle`, and make up for it in the offsets.

    Four bits then fit INT4. And a GPU, which rounds scales to 16 bits, subtracts no two large
    numbers that nearly cancel.
    """
    return _Unpacked(codes - middle, scales, offsets + middle * scales)


def _scales_and_offsets(blocks: Array) -> tuple[Array, Array]:
    """Q4_K and Q5_K pack eight scales and eight minimums, of 6 bits each, into 12 bytes."""
    first = blocks[:, 4:12].reshape(-1, 2, 4)  # Groups 0 to 3, under the top bits of 4 to 7.
    low = _fields(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4)
    both = np.concatenate([first & 63, low | first >> 6 << 4], axis=2).astype(np.float32)
    return _half(blocks, 0) * both[:, 0], -_half(blocks, 2) * both[:, 1]


def _q8_0(blocks: Array) -> _Unpacked:
    return _Unpacked(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q5_0(blocks: Array) -> _Unpacked:
    return _Unpacked(_five_bits(blocks[:, 2:]) - 16, _half(blocks, 0))


def _q5_1(blocks: Array) -> _Unpacked:
    return _centered(16, _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2))


def _q4_0(blocks: Array) -> _Unpacked:
    return _Unpacked(_fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0))


def _q4_1(blocks: Array) -> _Unpacked:
    return _centered(8, _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _q2_k(blocks: Array) -> _Unpacked:
    scales, minimums = np.hsplit(_fields(blocks[:, :16], 4, 16), 2)
    codes = _fields(blocks[:, 16:80], 2, 32)
    return _centered(2, codes, _half(blocks, 80) * scales, -_half(blocks, 82) * minimums)


def _q3_k(blocks: Array) -> _Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _Unpacked(codes - 4, _half(blocks, 108) * (scales - 32))


def _q4_k(blocks: Array) -> _Unpacked:
    return _centered(8, _fields(blocks[:, 16:], 4, 32), *_scales_and_offsets(blocks))


def _q5_k(blocks: Array) -> _Unpacked:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _centered(16, codes, *_scales_and_offsets(blocks))


def _q6_k(blocks: Array) -> _Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _Unpacked(codes - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _mxfp4(blocks: Array) -> _Unpacked:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127)
    return _Unpacked(_fields(blocks[:, 1:], 4, 16), scales)


_TYPES: dict[str, tuple[CodeType, Callable[[Array], _Unpacked]]] = {
    "Q8_0": (CodeType.INT8, _q8_0),
    "Q5_0": (CodeType.INT8, _q5_0),
    "Q5_1": (CodeType.INT8, _q5_1),
    "Q4_0": (CodeType.INT4, _q4_0),
    "Q4_1": (CodeType.INT4, _q4_1),
    "Q2_K": (CodeType.INT4, _q2_k),
    "Q3_K": (CodeType.INT4, _q3_k),
    "Q4_K": (CodeType.INT4, _q4_k),
    "Q5_K": (CodeType.INT8, _q5_k),
    "Q6_K": (CodeType.INT8, _q6_k),
    "MXFP4": (CodeType.FP4, _mxfp4),
}


@np.errstate(invalid="ignore", over="ignore")  # The caller reports scales that are not finite.
def unpack(data: torch.Tensor, type_name: str) -> QuantizedWeight:
    """`data` is uint8, and has one row's blocks in its last dimension."""
    code_type, unpack_blocks = _TYPES[type_name]
    block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    blocks, step = data.numpy().reshape(-1, block_bytes), _CHUNK_WEIGHTS // block_weights
    wholes = [
        np.empty((len(blocks), part.shape[1]), part.dtype)
        for part in unpack_blocks(blocks[:1])
        if part is not None
    ]
    for start in range(0, len(blocks), step):
        for whole, part in zip(wholes, unpack_blocks(blocks[start : start + step]), strict=False):
            whole[start : start + step] = part
    codes, scales, *offsets = (torch.from_numpy(each).view(*data.shape[:-1], -1) for each in wholes)
    group_size = codes.shape[-1] // scales.shape[-1]
    return QuantizedWeight(code_type, codes, scales, group_size, offsets[0] if offsets else None)
