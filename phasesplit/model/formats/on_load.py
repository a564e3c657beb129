"""`--quantization`: quantizes each matrix of an unquantized checkpoint as it is read."""

import re

import torch

from phasesplit.core.errors import StartupError
from phasesplit.kernels.quantized_weight import CodeType, Weight
from phasesplit.model.weights import Weights

_UNQUANTIZED = re.compile(r"\.(router|router\.proj|shared_expert_gate|in_proj_[ab])\.weight$")
"""These are tiny, and a small error in them changes which experts or memories a token uses."""
_ALWAYS_INT8 = ("embed_tokens.weight", "lm_head.weight")
"""An error in the head goes straight into the logits, and the embeddings often are the head."""


def quantize_on_load(weights: Weights, method: str) -> Weights:
    """`method` is a value of --quantization other than none."""
    return _QuantizingWeights(weights, CodeType(method))


class _QuantizingWeights(Weights):
    def __init__(self, stored: Weights, code_type: CodeType) -> None:
        self._stored, self._code_type = stored, code_type

    def has(self, name: str) -> bool:
        return self._stored.has(name)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self._stored.read(name, *shape)

    def read_matrix(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        from phasesplit.model.formats.rounding import quantize  # Only this path needs numba.

        weight = self._stored.read_matrix(name, *shape, transposed=transposed)
        if not isinstance(weight, torch.Tensor):
            raise StartupError(
                f"--quantization {self._code_type} needs an unquantized checkpoint, and this one "
                f"is already quantized: {name} is in {weight.code_type}. Leave the flag out."
            )
        if _UNQUANTIZED.search(name):
            return weight
        return quantize(weight, CodeType.INT8 if name in _ALWAYS_INT8 else self._code_type)

    def add_to_digest(self, prefixes: tuple[str, ...]) -> None:
        self._stored.add_to_digest(prefixes)

    def digest(self) -> int:
        return self._stored.digest()
