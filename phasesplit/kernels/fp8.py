"""FP8 (E4M3) numbers in torch, kept as bytes because few of its operations take the FP8 type."""

import torch
from torch import Tensor

FP8_MAX = 448.0


def encode_fp8(x: Tensor) -> Tensor:
    """Round to the nearest E4M3, and return its bytes. Large values saturate."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_fp8(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.view(torch.float8_e4m3fn).to(dtype)
