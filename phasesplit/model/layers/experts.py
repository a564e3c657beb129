"""The mixture-of-experts block: a router, and the MLPs that it chooses among."""

from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Cache, Experts, Matrix
from phasesplit.model.layer_config import ExpertsConfig
from phasesplit.model.layers.loader import Loader
from phasesplit.model.weights import Weights


class MixtureOfExperts(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
    ) -> None:
        self._kernels, self._config = loader.kernels, config
        hidden = loader.config.hidden_size
        self._router = loader.matrix({f"{prefix}.router": config.experts}, hidden, config.bias)
        self._experts = load_experts(loader, config, f"{prefix}.experts")

    def __call__(self, x: Array) -> Array:
        kernels, config = self._kernels, self._config
        logits = kernels.linear(x, self._router)
        weights, expert_ids = kernels.route(logits, config.top_k, config.renormalize)
        return kernels.run_experts(x, weights, expert_ids, self._experts)


def load_experts(
    loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
) -> Experts[Matrix]:
    weights, count = loader.weights, config.experts

    def load(parts: tuple[str, ...], outputs: int, inputs: int) -> Matrix:
        """Load one matrix of every expert. It merges `parts`, each of which has `outputs` rows."""
        fused, rows = f"{prefix}.{'_'.join(parts)}_proj", len(parts) * outputs
        bias = weights.read(f"{fused}_bias", count, rows) if config.bias else None
        if config.interleaved:
            order = torch.arange(rows).view(outputs, len(parts)).T.flatten()
            weight = weights.read(fused, count, inputs, rows).mT[:, order]
            bias = None if bias is None else bias[:, order]
        elif weights.has(fused):
            weight = weights.read(fused, count, rows, inputs)
        else:
            names = [f"{prefix}.{i}.{part}_proj.weight" for i in range(count) for part in parts]
            weight = _read_stacked(weights, names, outputs, inputs).view(count, rows, inputs)
        return loader.kernels.pack_experts(weight, bias)

    hidden, inner = loader.config.hidden_size, config.intermediate_size
    gate_up, down = load(("gate", "up"), inner, hidden), load(("down",), hidden, inner)
    return Experts(count, gate_up, down, config.activation)


def _read_stacked(weights: Weights, names: list[str], *shape: int) -> torch.Tensor:
    """Like `torch.stack`, but holds only one of the tensors at a time."""
    for index, name in enumerate(names):
        tensor = weights.read(name, *shape)
        if index == 0:
            stacked = tensor.new_empty(len(names), *shape)
        stacked[index] = tensor
    return stacked
