"""The mixture-of-experts blocks: a router, and the MLPs that it chooses among."""

from typing import Generic

import torch

from phasesplit.kernels.interface import Array, Cache, Experts, Matrix
from phasesplit.model.layer_config import ExpertsConfig, MlpConfig
from phasesplit.model.layers.loader import Loader
from phasesplit.model.layers.mlp import Mlp
from phasesplit.model.weights import Weights


class MixtureOfExperts(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
    ) -> None:
        self._kernels, self._config = loader.kernels, config
        hidden = loader.config.hidden_size
        self._router = loader.matrix({f"{prefix}.router": config.experts}, hidden, config.bias)
        self._experts = load_experts(loader, config, f"{prefix}.experts")
        if config.shared_size:
            shared = MlpConfig(config.shared_size, config.activation)
            self._shared = Mlp(loader, shared, f"{prefix}.shared_expert")
            self._shared_gate = loader.matrix({f"{prefix}.shared_expert_gate": 1}, hidden)

    def __call__(self, x: Array) -> Array:
        kernels, config = self._kernels, self._config
        logits = kernels.linear(x, self._router)
        weights, expert_ids = kernels.route(logits, config.top_k, config.renormalize)
        routed = kernels.run_experts(x, weights, expert_ids, self._experts)
        if not config.shared_size:
            return routed
        shared = kernels.sigmoid_gate(self._shared(x), kernels.linear(x, self._shared_gate))
        return kernels.add(routed, shared, 1.0)


class ParallelExperts(Generic[Array, Matrix, Cache]):
    """Gemma 4's experts beside a dense MLP. They and their router each normalize the residual."""

    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
    ) -> None:
        self._kernels, self._config, self._eps = loader.kernels, config, loader.config.norm_eps
        hidden, read = loader.config.hidden_size, loader.weights.read
        from_torch = loader.kernels.from_torch

        def norm(name: str) -> torch.Tensor:
            return loader.norm_weight(f"{prefix}.{name}", hidden)

        self._router_norm = from_torch(read(f"{prefix}.router.scale", hidden).float() / hidden**0.5)
        self._router = loader.matrix({f"{prefix}.router.proj": config.experts}, hidden)
        scales = read(f"{prefix}.router.per_expert_scale", config.experts)
        self._experts = load_experts(loader, config, f"{prefix}.experts", scales)
        self._norm = from_torch(norm("pre_feedforward_layernorm_2"))
        self._dense_out_norm = from_torch(norm("post_feedforward_layernorm_1")[None])
        self._out_norm = from_torch(norm("post_feedforward_layernorm_2")[None])

    def __call__(self, dense: Array, residual: Array) -> tuple[Array, Array]:
        """Return the sum of the dense MLP's output and the experts', and the residual."""
        kernels, config, eps = self._kernels, self._config, self._eps
        x, residual = kernels.add_norm(residual, None, self._router_norm, eps)
        logits = kernels.linear(x, self._router)
        weights, expert_ids = kernels.route(logits, config.top_k, config.renormalize)
        x, residual = kernels.add_norm(residual, None, self._norm, eps)
        routed = kernels.run_experts(x, weights, expert_ids, self._experts)
        routed = kernels.norm_slices(routed, self._out_norm, eps)
        dense = kernels.norm_slices(dense, self._dense_out_norm, eps)
        return kernels.add(dense, routed, 1.0), residual


def load_experts(
    loader: Loader[Array, Matrix, Cache],
    config: ExpertsConfig,
    prefix: str,
    output_scales: torch.Tensor | None = None,
) -> Experts[Matrix]:
    """`output_scales` has a factor for each expert, which is folded into its down projection."""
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
        if output_scales is not None and parts == ("down",):
            weight = weight * output_scales.float()[:, None, None]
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
