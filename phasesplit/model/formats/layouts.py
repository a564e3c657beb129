"""How each safetensors format lays out a quantized matrix, and a reader for each layout."""

from collections.abc import Callable
from dataclasses import replace

import torch

from phasesplit.core.errors import StartupError
from phasesplit.kernels.quantized_weight import QuantizedWeight
from phasesplit.model.formats.bit_packing import to_signed, unpack_columns, unpack_rows
from phasesplit.model.formats.stored_matrix import Scales, StoredMatrix, ceil_div, damaged
from phasesplit.model.quantization_config import WHOLE
from phasesplit.model.weights import is_unquantized, wrong_dtype

Reader = Callable[[StoredMatrix, str], QuantizedWeight]
"""Takes the matrix, and the name of the tensor that has its codes."""
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_MXFP4_GROUP = 32
_FP8_NAN, _FP8_NEGATIVE_NAN = 0x7F, 0xFF


def find_layout(matrix: StoredMatrix) -> tuple[Reader, str] | None:
    """Return a quantized matrix's reader and the name of its codes. None if it is not quantized."""
    readers: dict[str, Reader] = {
        matrix.part("qweight"): _read_awq if matrix.quantization.method == "awq" else _read_gptq,
        matrix.part("weight_packed"): _read_packed,
        f"{matrix.name}_blocks": _read_mxfp4,
        matrix.name: _read_bytes,
        matrix.part("weight"): _read_bytes,
    }
    if (name := matrix.first_stored(readers)) is None:
        return None
    is_plain = name == matrix.name and not matrix.first_stored(_scale_names(matrix))
    if is_plain and is_unquantized(matrix.files.read_stored(name)):
        return None
    return readers[name], name


def _read_bytes(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """FP8 and int8, from any tool: a byte for each weight, under the weight's usual name."""
    stored = matrix.files.read_stored(name)
    if stored.dtype not in (torch.float8_e4m3fn, torch.int8):
        raise wrong_dtype(name, stored, "float8_e4m3fn or int8, since it is quantized")
    codes = matrix.read(name, stored.dtype, matrix.shape).view(torch.int8)
    schemes = (
        matrix.schemes("fp8") if stored.is_floating_point() else matrix.schemes("int4", "int8")
    )
    names = _scale_names(matrix)
    if (scales_name := matrix.first_stored(names)) is None:
        raise StartupError(f"The weights lack {names[0]} or {names[1]}, which {name} needs.")
    scales = matrix.read_scales(scales_name, schemes)
    if stored.is_floating_point():
        if int(codes.max()) == _FP8_NAN or int(codes.view(torch.uint8).max()) == _FP8_NEGATIVE_NAN:
            raise damaged(name, "has a weight that is NaN")
        return matrix.assemble("fp8", codes, scales)
    # W4A8 checkpoints store each 4-bit code in a byte.
    is_int4 = any(s.bits == 4 for s in scales.schemes) and codes.min() >= -8 and codes.max() < 8
    return _with_zero_points(matrix, 4 if is_int4 else 8, codes, scales)


def _read_packed(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """compressed-tensors' packed formats: consecutive inputs share an int32, or for FP4 a byte."""
    *rows, inputs = matrix.shape
    if matrix.files.read_stored(name).dtype == torch.uint8:
        return _read_packed_fp4(matrix, name)
    widths = {(*rows, ceil_div(inputs * bits, 32)): bits for bits in _integer_widths(matrix)}
    words = matrix.read(name, torch.int32, *widths)
    bits = widths[tuple(words.shape)]
    scales = matrix.read_scales(matrix.part("weight_scale"), matrix.schemes(f"int{bits}"))
    codes = to_signed(unpack_columns(words, bits, inputs), bits)
    return _with_zero_points(matrix, bits, codes, scales)


def _read_packed_fp4(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """NVFP4 has FP8 scales, which a scale for the whole matrix divides. MXFP4 has E8M0 scales."""
    *rows, inputs = matrix.shape
    data = matrix.read(name, torch.uint8, (*rows, inputs // 2))
    scales = matrix.read_scales(scales_name := matrix.part("weight_scale"), matrix.schemes("fp4"))
    if matrix.files.read_stored(scales_name).dtype == torch.float8_e4m3fn:
        per_tensor = [replace(scales.schemes[0], block=(WHOLE, WHOLE))]
        divisors = matrix.read_scales(global_name := matrix.part("weight_global_scale"), per_tensor)
        values = scales.values / divisors.values.index_select(-2, divisors.row_blocks)
        if not values.isfinite().all():
            raise damaged(global_name, "has a scale of 0")
        scales = replace(scales, values=values)
    return matrix.assemble("fp4", unpack_columns(data, 4, inputs).view(torch.int8), scales)


def _with_zero_points(
    matrix: StoredMatrix, bits: int, codes: torch.Tensor, scales: Scales
) -> QuantizedWeight:
    """Add compressed-tensors' zero points, which are bytes or else packed along the outputs."""
    name, zero_points = matrix.part("weight_zero_point"), None
    *experts, rows, groups = shape = tuple(scales.values.shape)
    symmetric = {scheme.symmetric for scheme in scales.schemes}
    if symmetric == {False} or (False in symmetric and matrix.files.has(name)):
        if matrix.files.read_stored(name).dtype == torch.int32:
            words = matrix.read(name, torch.int32, (*experts, ceil_div(rows * bits, 32), groups))
            zero_points = to_signed(unpack_rows(words, bits, rows), bits)
        else:
            shapes = [shape, shape[:-1]] if groups == 1 else [shape]
            zero_points = matrix.read(name, torch.int8, *shapes).reshape(shape)
    return matrix.assemble(f"int{bits}", codes, scales, zero_points, matrix.part("weight_g_idx"))


def _read_gptq(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """Every tensor is transposed. Codes are packed along the inputs, zeros along the outputs."""
    outputs, inputs = matrix.shape[-2:]
    widths = {(ceil_div(inputs * bits, 32), outputs): bits for bits in _integer_widths(matrix)}
    words = matrix.read(name, torch.int32, *widths)
    bits = widths[len(words), outputs]
    scales = matrix.read_scales(
        matrix.part("scales"), matrix.schemes(f"int{bits}"), transposed=True
    )
    zeros = _read_qzeros(matrix, bits, scales)
    if matrix.quantization.method != "gptq_v2":
        # The first format stores each zero point minus 1. As in GPTQModel, the sum is of whole
        # words, so that a zero point of 0 returns what it borrowed from its neighbour.
        zeros = zeros + _ONE_IN_EACH_CODE[bits]
    zero_points = to_signed(unpack_rows(zeros, bits, outputs), bits)
    codes = to_signed(unpack_columns(words.T, bits, inputs), bits)
    return matrix.assemble(f"int{bits}", codes, scales, zero_points, matrix.part("g_idx"))


def _read_awq(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """Every tensor is transposed. Codes and zeros are packed along the outputs, the even first."""
    outputs, inputs = matrix.shape[-2:]
    words = matrix.read(name, torch.int32, (inputs, ceil_div(outputs, 8)))
    scales = matrix.read_scales(matrix.part("scales"), matrix.schemes("int4"), transposed=True)
    codes, zero_points = (
        to_signed(unpack_rows(each, 4, outputs, _AWQ_ORDER), 4)
        for each in (words.T, _read_qzeros(matrix, 4, scales))
    )
    return matrix.assemble("int4", codes, scales, zero_points)


def _read_mxfp4(matrix: StoredMatrix, name: str) -> QuantizedWeight:
    """gpt-oss's experts. Unlike its unquantized ones, they are [experts, outputs, inputs]."""
    *rows, inputs = matrix.shape
    data = matrix.read(
        name, torch.uint8, (*rows, ceil_div(inputs, _MXFP4_GROUP), _MXFP4_GROUP // 2)
    )
    scales = matrix.read_scales(f"{matrix.name}_scales", matrix.schemes("fp4"))
    codes = unpack_columns(data.flatten(-2), 4, inputs)
    return matrix.assemble("fp4", codes.view(torch.int8), scales)


def _read_qzeros(matrix: StoredMatrix, bits: int, scales: Scales) -> torch.Tensor:
    """Return AWQ's or GPTQ's packed zero points as [words, groups]."""
    outputs, groups = scales.values.shape[-2:]
    return matrix.read(matrix.part("qzeros"), torch.int32, (groups, ceil_div(outputs * bits, 32))).T


def _integer_widths(matrix: StoredMatrix) -> list[int]:
    return sorted({scheme.bits for scheme in matrix.schemes("int4", "int8")})


def _scale_names(matrix: StoredMatrix) -> list[str]:
    """Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does."""
    prefixes = (matrix.name, matrix.part("weight"))  # They differ for fused experts.
    return [f"{prefix}_{suffix}" for prefix in prefixes for suffix in ("scale", "scale_inv")]
