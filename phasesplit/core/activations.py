"""The MLP activation functions."""

import math
from dataclasses import dataclass
from enum import StrEnum


class Activation(StrEnum):
    """The activations that config.json can name."""

    SILU = "silu"
    GELU_TANH = "gelu_pytorch_tanh"

    @property
    def coefficients(self) -> tuple[float, float]:
        """The (a, b) in x * sigmoid(a * x + b * x ** 3), a form that covers both."""
        slope = math.sqrt(8 / math.pi)
        return (1.0, 0.0) if self is Activation.SILU else (slope, slope * 0.044715)


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gated activation: gate * sigmoid(alpha * gate) * (up + 1).

    First `gate` is clamped to at most `limit`, and `up` to between -`limit` and `limit`.
    """

    alpha: float
    limit: float


GatedActivation = Activation | ClampedSwiglu


def gate_coefficients(activation: GatedActivation) -> tuple[float, float, float]:
    """The (a, b) of `Activation.coefficients`, and the limit of a `ClampedSwiglu` or else 0."""
    if isinstance(activation, ClampedSwiglu):
        return float(activation.alpha), 0.0, float(activation.limit)
    return *activation.coefficients, 0.0
