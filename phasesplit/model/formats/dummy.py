"""`--load-format dummy` for a quantized checkpoint's config: random codes in its format."""

import math
import re

import torch
import xxhash

from phasesplit.core.sharding import Shard
from phasesplit.kernels.quantized_weight import CodeType, QuantizedWeight, Weight
from phasesplit.model.formats.stored_matrix import ceil_div
from phasesplit.model.quantization_config import CheckpointQuantization
from phasesplit.model.weights import DummyWeights

_USUALLY_QUANTIZED = re.compile(r"layers\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?")
_CODES = {
    # The range of the random bytes, and the root mean square of the values that they stand for.
    CodeType.INT4: (-7, 8, 4.3),
    CodeType.INT8: (-127, 128, 73.6),
    CodeType.FP4: (0, 16, 2.9),
    CodeType.FP8: (-128, 128, 100.0),
}


def open_dummy(
    quantization: CheckpointQuantization | None, device: torch.device, shard: Shard | None = None
) -> DummyWeights:
    if quantization and quantization.schemes:
        return _DummyCodes(quantization, device, shard)
    return DummyWeights(device, shard)


class _DummyCodes(DummyWeights):
    """The layers' projections have the config's largest scheme, so speed and memory are typical."""

    def __init__(
        self, quantization: CheckpointQuantization, device: torch.device, shard: Shard | None
    ) -> None:
        super().__init__(device, shard)
        self._scheme = max(quantization.schemes, key=lambda scheme: scheme.bits_per_weight)
        self._experts_only = quantization.experts_only

    def read_matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        if not _USUALLY_QUANTIZED.fullmatch(name) or (self._experts_only and "experts" not in name):
            return super().read_matrix(name, *shape, transposed=transposed)
        code_type, device, inputs = CodeType(self._scheme.code_type), self._device, shape[-1]
        low, high, magnitude = _CODES[code_type]
        generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        codes.random_(low, high, generator=generator)
        if code_type == CodeType.FP8:
            codes &= ~1  # The two NaNs are odd.
        group_size = min(self._scheme.block[1] or inputs, inputs)
        # About 1 / sqrt(inputs) for a weight keeps activations steady. MXFP4 needs a power of two.
        scale = 2.0 ** -round(math.log2(magnitude * inputs**0.5))
        scales = torch.full((*shape[:-1], ceil_div(inputs, group_size)), scale, device=device)
        offsets = None
        if not self._scheme.symmetric:
            offsets = scales * torch.empty_like(scales).random_(-1, 2, generator=generator)
        return QuantizedWeight(code_type, codes, scales, group_size, offsets)
