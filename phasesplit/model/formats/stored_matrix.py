"""The tensors that store one quantized matrix, checked against what the config implies."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from phasesplit.core.errors import StartupError
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight
from phasesplit.model.quantization_config import CheckpointQuantization, Scheme
from phasesplit.model.weights import FileWeights, wrong_dtype, wrong_shape


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def damaged(name: str, fault: str) -> StartupError:
    return StartupError(
        f"{name} {fault}. The checkpoint is damaged: download it again, or quantize it again."
    )


@dataclass(frozen=True)
class Scales:
    values: torch.Tensor
    """float32, with one for each block of the matrix."""
    row_blocks: torch.Tensor
    """The row of `values` that each output uses."""
    group_size: int
    schemes: list[Scheme]
    """Those of the config's schemes that have this many scales."""


@dataclass(frozen=True)
class StoredMatrix:
    files: FileWeights
    quantization: CheckpointQuantization
    name: str
    """The name that it would have unquantized."""
    shape: tuple[int, ...]
    """[outputs, inputs], or [experts, outputs, inputs]."""

    def part(self, suffix: str) -> str:
        """The name of another tensor of its module, such as `q_proj.scales`."""
        return f"{self.name.removesuffix('.weight')}.{suffix}"

    def read(self, name: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> torch.Tensor:
        """Return a tensor, which must have this dtype and one of these shapes."""
        tensor = self.files.read_stored(name)
        if tensor.dtype != dtype:
            raise wrong_dtype(name, tensor, dtype)
        if tensor.shape not in shapes:
            raise wrong_shape(name, tensor.shape, *shapes)
        return tensor

    def schemes(self, *code_types: str) -> list[Scheme]:
        """The config's schemes with these code types. There must be one."""
        if not (found := [s for s in self.quantization.schemes if s.code_type in code_types]):
            raise StartupError(
                f"{self.name} is stored as {' or '.join(code_types)}, but config.json describes "
                f"{self.quantization.name}. Check that the two come from the same model."
            )
        return found

    def read_floats(self, name: str) -> torch.Tensor:
        """Return scales as finite float32 numbers. Bytes are E8M0: a power of two each."""
        stored = self.files.read_stored(name)
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        if not stored.is_floating_point():
            raise wrong_dtype(name, stored, "a floating-point type")
        if not (scales := stored.float()).isfinite().all():
            raise damaged(name, "has a scale that is infinite or NaN")
        return scales

    def read_scales(self, name: str, schemes: Sequence[Scheme], transposed: bool = False) -> Scales:
        """Return the scales, and find from their shape which of the schemes this matrix has."""
        values, (*experts, outputs, inputs) = self.read_floats(name), self.shape
        # Per-tensor and per-channel scales are often stored without their dimensions of 1.
        stored_shape = values.shape
        values = values.reshape(*stored_shape, *[1] * (len(self.shape) - values.ndim))
        values = values.mT if transposed else values
        # Fused gate and up projections may have been quantized apart, and joined afterwards.
        for parts in (1, 2) if self.name.endswith("gate_up_proj") else (1,):
            rows = outputs // parts
            blocks = {
                each: (min(each.block[0] or rows, rows), min(each.block[1] or inputs, inputs))
                for each in schemes
            }
            shapes = {
                block: (*experts, parts * ceil_div(rows, block[0]), ceil_div(inputs, block[1]))
                for block in blocks.values()
            }
            if len(fits := [block for block in shapes if shapes[block] == values.shape]) > 1:
                raise StartupError(f"{name} fits several of config.json's group sizes: {fits}.")
            if fits:
                (height, width), index = fits[0], torch.arange(outputs)
                row_blocks = index // rows * ceil_div(rows, height) + index % rows // height
                return Scales(values, row_blocks, width, [s for s in blocks if blocks[s] in fits])
            if parts == 1:
                expected = [shape[::-1] if transposed else shape for shape in shapes.values()]
        raise wrong_shape(name, stored_shape, *expected)

    def assemble(
        self,
        code_type: str,
        codes: torch.Tensor,
        scales: Scales,
        zero_points: torch.Tensor | None = None,
        group_index: str | None = None,
    ) -> QuantizedWeight:
        """A weight is (code - zero point) x scale. `group_index` names each column's group."""

        def by_row(values: torch.Tensor) -> torch.Tensor:
            return values.index_select(-2, scales.row_blocks)

        offsets = None
        if zero_points is not None and zero_points.any():
            offsets = by_row(-zero_points.float() * scales.values)
        weight = QuantizedWeight(
            CodeType(code_type), codes, by_row(scales.values), scales.group_size, offsets
        )
        is_required = all(scheme.act_order for scheme in scales.schemes)
        if group_index and (is_required or self.files.has(group_index)):
            return self._sort_into_groups(weight, group_index, is_required)
        return weight

    def first_stored(self, names: Collection[str]) -> str | None:
        return next((name for name in names if self.files.has(name)), None)

    def _sort_into_groups(
        self, weight: QuantizedWeight, name: str, is_required: bool
    ) -> QuantizedWeight:
        inputs = self.shape[-1]
        groups = self.read(name, torch.int32, (inputs,))
        in_order = torch.arange(inputs, dtype=torch.int32) // weight.group_size
        # compressed-tensors leaves an unused index at -1.
        if groups.equal(in_order) or (not is_required and (groups == -1).all()):
            return weight
        ordered, order = groups.sort(stable=True)
        if not ordered.equal(in_order):
            raise damaged(name, f"does not divide the inputs into groups of {weight.group_size}")
        if ".experts." in self.name:
            raise StartupError(f"{name} is in activation order, which experts do not support.")
        codes = weight.codes.gather(-1, order.expand(self.shape))
        return replace(weight, codes=codes, input_order=order)
