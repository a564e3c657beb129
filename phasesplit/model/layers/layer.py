"""One decoder layer: an attention block and an MLP block, each with its norms and residual."""

from collections.abc import Callable
from typing import Generic

from phasesplit.kernels.interface import Array, Batch, Cache, Matrix
from phasesplit.model.layer_config import ExpertsConfig
from phasesplit.model.layers.attention import Attention
from phasesplit.model.layers.experts import MixtureOfExperts
from phasesplit.model.layers.loader import Loader
from phasesplit.model.layers.mlp import Mlp


class Layer(Generic[Array, Matrix, Cache]):
    def __init__(self, loader: Loader[Array, Matrix, Cache], index: int) -> None:
        model, prefix = loader.config, f"layers.{index}"
        config = model.layer_configs[index]
        self._kernels, self._eps = loader.kernels, model.norm_eps

        def norm(name: str, *slices: int) -> Array:
            weight = loader.norm_weight(f"{prefix}.{name}_layernorm", model.hidden_size)
            return loader.kernels.from_torch(weight.view(*slices, -1))

        self._attention_norm = norm("input")
        self._attention = Attention(loader, config.attention, index)
        self._attention_out_norm = norm("post_attention", 1) if model.output_norms else None
        self._mlp_norm = norm("pre_feedforward" if model.output_norms else "post_attention")
        self._mlp: Callable[[Array], Array]
        if isinstance(config.mlp, ExpertsConfig):
            self._mlp = MixtureOfExperts(loader, config.mlp, f"{prefix}.mlp")
        else:
            self._mlp = Mlp(loader, config.mlp, f"{prefix}.mlp")
        self._mlp_out_norm = norm("post_feedforward", 1) if model.output_norms else None

    def __call__(
        self,
        hidden: Array,
        residual: Array | None,
        batch: Batch[Array],
        cache: Cache,
        on_layer_stored: Callable[[int], None],
    ) -> tuple[Array, Array]:
        """Return the MLP's output and the residual. The next norm adds the two."""
        add_norm, eps = self._kernels.add_norm, self._eps
        hidden, residual = add_norm(hidden, residual, self._attention_norm, eps)
        hidden = self._attention(hidden, batch, cache, on_layer_stored)
        hidden = self._normed(hidden, self._attention_out_norm)
        hidden, residual = add_norm(hidden, residual, self._mlp_norm, eps)
        return self._normed(self._mlp(hidden), self._mlp_out_norm), residual

    def _normed(self, x: Array, gains: Array | None) -> Array:
        return x if gains is None else self._kernels.norm_slices(x, gains, self._eps)
