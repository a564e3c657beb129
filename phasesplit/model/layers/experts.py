"""The mixture-of-experts blocks: a router, and the MLPs that it chooses among."""

from typing import Generic

import torch

from phasesplit.core.sharding import as_slice, split_columns
from phasesplit.kernels.interface import Array, Cache, Experts, Matrix
from phasesplit.kernels.quantized_weight import (
    Weight,
    concat_rows,
    scale_rows,
    select_rows,
    split_into_experts,
)
from phasesplit.model.layer_config import ExpertsConfig, MlpConfig
from phasesplit.model.layers.loader import Loader, Projection
from phasesplit.model.layers.mlp import Mlp
from phasesplit.model.layers.output_projection import OutputSharding


class MixtureOfExperts(Generic[Array, Matrix, Cache]):
    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
    ) -> None:
        self._kernels, self._config = loader.kernels, config
        hidden = loader.config.hidden_size
        router = Projection(f"{prefix}.router", config.experts)
        self._router = loader.matrix(router, inputs=hidden, has_bias=config.bias)
        self._experts = _RoutedExperts(loader, config, f"{prefix}.experts")
        if config.shared_size:
            shared = MlpConfig(config.shared_size, config.activation)
            self._shared = Mlp(loader, shared, f"{prefix}.shared_expert")
            gate = Projection(f"{prefix}.shared_expert_gate", 1)
            self._shared_gate = loader.matrix(gate, inputs=hidden)

    def __call__(self, x: Array) -> Array:
        kernels, config = self._kernels, self._config
        routed = self._experts(x, kernels.linear(x, self._router))
        if not config.shared_size:
            return routed
        shared = kernels.sigmoid_gate(self._shared(x), kernels.linear(x, self._shared_gate))
        return kernels.add(routed, shared, 1.0)


class ParallelExperts(Generic[Array, Matrix, Cache]):
    """Gemma 4's experts beside a dense MLP. They and their router each normalize the residual."""

    def __init__(
        self, loader: Loader[Array, Matrix, Cache], config: ExpertsConfig, prefix: str
    ) -> None:
        self._kernels, self._eps = loader.kernels, loader.config.norm_eps
        hidden, read = loader.config.hidden_size, loader.weights.read
        from_torch = loader.kernels.from_torch

        def norm(name: str) -> torch.Tensor:
            return loader.norm_weight(f"{prefix}.{name}", hidden)

        self._router_norm = from_torch(read(f"{prefix}.router.scale", hidden).float() / hidden**0.5)
        router = Projection(f"{prefix}.router.proj", config.experts)
        self._router = loader.matrix(router, inputs=hidden)
        scales = read(f"{prefix}.router.per_expert_scale", config.experts)
        self._experts = _RoutedExperts(loader, config, f"{prefix}.experts", scales)
        self._norm = from_torch(norm("pre_feedforward_layernorm_2"))
        self._dense_out_norm = from_torch(norm("post_feedforward_layernorm_1")[None])
        self._out_norm = from_torch(norm("post_feedforward_layernorm_2")[None])

    def __call__(self, dense: Array, residual: Array) -> tuple[Array, Array]:
        """Return the sum of the dense MLP's output and the experts', and the residual."""
        kernels, eps = self._kernels, self._eps
        x, residual = kernels.add_norm(residual, None, self._router_norm, eps)
        logits = kernels.linear(x, self._router)
        x, residual = kernels.add_norm(residual, None, self._norm, eps)
        routed = kernels.norm_slices(self._experts(x, logits), self._out_norm, eps)
        dense = kernels.norm_slices(dense, self._dense_out_norm, eps)
        return kernels.add(dense, routed, 1.0), residual


class _RoutedExperts(Generic[Array, Matrix, Cache]):
    """Each rank holds a part of every expert, so all have equal work whichever are chosen."""

    def __init__(
        self,
        loader: Loader[Array, Matrix, Cache],
        config: ExpertsConfig,
        prefix: str,
        output_scales: torch.Tensor | None = None,
    ) -> None:
        """`output_scales` has a factor for each expert, to be folded into its down projection."""
        self._kernels, self._config = loader.kernels, config
        weights, count, pack = loader.weights, config.experts, loader.pack
        hidden, inner = loader.config.hidden_size, config.intermediate_size
        parts = split_columns(inner, loader.shard.degree)
        own = parts[loader.shard.rank]
        self._sharding = sharding = OutputSharding(loader.collectives, parts, hidden)
        # Checkpoints have either one tensor for all experts, or a matrix for each.
        is_fused = config.interleaved or weights.has(f"{prefix}.gate_up_proj")

        def read_fused(name: str, outputs: int, inputs: int) -> Weight:
            shape = (count, outputs, inputs)
            return weights.read_matrix(f"{prefix}.{name}", *shape, transposed=config.interleaved)

        def read_one(expert: int, name: str, *shape: int) -> Weight:
            return weights.read_matrix(f"{prefix}.{expert}.{name}.weight", *shape)

        def read_bias(name: str, outputs: int) -> torch.Tensor | None:
            return weights.read(f"{prefix}.{name}_bias", count, outputs) if config.bias else None

        def load_gate_up() -> Matrix:
            stored = torch.arange(2 * inner)
            halves = stored.view(inner, 2).T if config.interleaved else stored.view(2, inner)
            rows = halves[:, as_slice(own)].flatten()
            if is_fused:
                weight = select_rows(read_fused("gate_up_proj", 2 * inner, hidden), rows)
            else:
                matrices = [
                    select_rows(read_one(expert, name, inner, hidden), as_slice(own))
                    for expert in range(count)
                    for name in ("gate_proj", "up_proj")
                ]
                weight = split_into_experts(concat_rows(matrices), count)
            bias = read_bias("gate_up_proj", 2 * inner)
            return pack(weight, None if bias is None else bias[:, rows])

        def load_down() -> Matrix:
            if is_fused:
                weight = sharding.own_weight(read_fused("down_proj", hidden, inner))
            else:
                whole = (read_one(expert, "down_proj", hidden, inner) for expert in range(count))
                weight = split_into_experts(concat_rows([*map(sharding.own_weight, whole)]), count)
            if output_scales is not None:
                weight = scale_rows(weight, output_scales.float()[:, None, None])
            return pack(weight, sharding.own_bias(read_bias("down_proj", hidden)))

        gate_up, down = load_gate_up(), load_down()
        self._experts = Experts(count, gate_up, down, config.activation, sharding.before)

    def __call__(self, x: Array, router_logits: Array) -> Array:
        kernels, config = self._kernels, self._config
        weights, expert_ids = kernels.route(router_logits, config.top_k, config.renormalize)
        return self._sharding.after(kernels.run_experts(x, weights, expert_ids, self._experts))
