"""Random quantized matrices, in the forms that the checkpoint formats have."""

from typing import NamedTuple

import torch

from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight

_CODES = {
    CodeType.INT4: torch.arange(-8, 8),
    CodeType.INT8: torch.arange(-128, 128),
    CodeType.FP4: torch.arange(16),
    CodeType.FP8: torch.tensor([code for code in range(-128, 128) if code & 127 != 127]),  # No NaN.
}
_LARGEST = {CodeType.INT4: 8, CodeType.INT8: 128, CodeType.FP4: 6, CodeType.FP8: 448}


class Form(NamedTuple):
    code_type: CodeType
    group_size: int | None
    """None for whole rows."""
    offsets: bool = False
    act_order: bool = False

    def random(self, *shape):
        generator, codes = torch.Generator().manual_seed(0), _CODES[self.code_type]
        codes = codes[torch.randint(len(codes), shape, generator=generator)].to(torch.int8)
        size = self.group_size or shape[-1]
        groups = (*shape[:-1], -(-shape[-1] // size))
        scales = torch.randn(groups, generator=generator) / (8 * _LARGEST[self.code_type])
        offsets = torch.randn(groups, generator=generator) / 16 if self.offsets else None
        order = torch.randperm(shape[-1], generator=generator) if self.act_order else None
        return QuantizedWeight(self.code_type, codes, scales, size, offsets, order)


FORMS = {
    "gptq": Form(CodeType.INT4, 128, offsets=True, act_order=True),
    "q4_0": Form(CodeType.INT4, 32),
    "q4_k": Form(CodeType.INT4, 32, offsets=True),
    "q6_k": Form(CodeType.INT8, 16),
    "int8": Form(CodeType.INT8, 64),
    "int8-rows": Form(CodeType.INT8, None, offsets=True),
    "mxfp4": Form(CodeType.FP4, 32),
    "fp8-rows": Form(CodeType.FP8, None),
    "fp8-blocks": Form(CodeType.FP8, 128),
    "groups-of-21": Form(CodeType.INT4, 21, offsets=True),
    "groups-of-192": Form(CodeType.INT4, 192),
}


def error_of(actual, expected):
    """The relative error of the worst row."""
    return ((actual.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)).max()
