"""One decoder layer: an attention or recurrent block and an MLP, with their norms and residual."""

from collections.abc import Callable
from typing import Generic

from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.model.layer_config import DeltaNetConfig, ExpertsConfig
from phasesplit.model.layers.attention import Attention
from phasesplit.model.layers.delta_net import GatedDeltaNet
from phasesplit.model.layers.experts import MixtureOfExperts, ParallelExperts
from phasesplit.model.layers.loader import Loader
from phasesplit.model.layers.mlp import Mlp
from phasesplit.model.layers.per_layer_input import PerLayerInput


class Layer(Generic[Array, Matrix, Cache]):
    def __init__(self, loader: Loader[Array, Matrix, Cache], index: int) -> None:
        model, prefix = loader.config, f"layers.{index}"
        config = model.layer_configs[index]
        self._kernels, self._eps = loader.kernels, model.norm_eps
        self._index, self._is_sharded = index, loader.shard.degree > 1

        def norm(name: str, *slices: int) -> Array:
            weight = loader.norm_weight(f"{prefix}.{name}_layernorm", model.hidden_size)
            return loader.kernels.from_torch(weight.view(*slices, -1))

        self._attention_norm = norm("input")
        self._attention: Attention[Array, Matrix, Cache] | GatedDeltaNet[Array, Matrix, Cache]
        if isinstance(config.attention, DeltaNetConfig):
            self._attention = GatedDeltaNet(loader, config.attention, index)
        else:
            self._attention = Attention(loader, config.attention, index)
        self._attention_out_norm = norm("post_attention", 1) if model.output_norms else None
        self._mlp_norm = norm("pre_feedforward" if model.output_norms else "post_attention")
        self._mlp: Callable[[Array], Array]
        if isinstance(config.mlp, ExpertsConfig):
            self._mlp = MixtureOfExperts(loader, config.mlp, f"{prefix}.mlp")
        else:
            self._mlp = Mlp(loader, config.mlp, f"{prefix}.mlp")
        self._mlp_out_norm = norm("post_feedforward", 1) if model.output_norms else None
        experts, per_layer = config.parallel_experts, model.per_layer_input
        self._parallel_experts = ParallelExperts(loader, experts, prefix) if experts else None
        self._per_layer_input = PerLayerInput(loader, per_layer, index) if per_layer else None
        # As in transformers, a checkpoint may leave the scalar out.
        has_scalar = model.layer_scalars and loader.weights.has(name := f"{prefix}.layer_scalar")
        self._scalar = float(loader.weights.read(name, 1)) if has_scalar else 1.0

    def __call__(
        self,
        hidden: Array,
        residual: Array | None,
        per_layer_inputs: Array | None,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
    ) -> tuple[Array, Array | None]:
        """Return the last block's output and the residual, if any. The next norm adds the two."""
        add, add_norm, eps = self._kernels.add, self._kernels.add_norm, self._eps
        hidden, residual = add_norm(hidden, residual, self._attention_norm, eps)
        if self._is_sharded:
            # Only after the block's collective is it certain that every rank has stored its heads.
            hidden = self._attention(hidden, batch, cache, lambda layer: None)
            on_layer_stored(self._index)
        else:
            hidden = self._attention(hidden, batch, cache, on_layer_stored)
        hidden = self._normed(hidden, self._attention_out_norm)
        hidden, residual = add_norm(hidden, residual, self._mlp_norm, eps)
        hidden = self._mlp(hidden)
        if self._parallel_experts:
            hidden, residual = self._parallel_experts(hidden, residual)
        hidden = self._normed(hidden, self._mlp_out_norm)
        if self._per_layer_input and per_layer_inputs is not None:
            residual = add(hidden, residual, 1.0)
            hidden = self._per_layer_input(residual, per_layer_inputs)
        if self._scalar != 1:
            return add(hidden, residual, self._scalar), None
        return hidden, residual

    def _normed(self, x: Array, gains: Array | None) -> Array:
        return x if gains is None else self._kernels.norm_slices(x, gains, self._eps)
