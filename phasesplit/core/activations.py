"""The MLP activation functions, by their names in config.json."""

import math
from enum import StrEnum


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_pytorch_tanh"

    @property
    def coefficients(self) -> tuple[float, float]:
        """The (a, b) in x * sigmoid(a * x + b * x ** 3), a form that covers both."""
        slope = math.sqrt(8 / math.pi)
        return (1.0, 0.0) if self is Activation.SILU else (slope, slope * 0.044715)
