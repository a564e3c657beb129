"""The interface of a kernel back end, as the decoder and KV transfer use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch

from phasesplit.core.activations import Activation, GatedActivation
from phasesplit.core.blocks import BLOCK_TOKENS


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        """The size of one row: the keys and values of one token in one layer."""
        return 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * self.layers * self.row_bytes


class KvCache(Protocol):
    """A paged KV cache, in the back end's own layout. Free slots may hold anything, even NaN.

    A slot holds one token, and slot `s` is in block `s // BLOCK_TOKENS`. `gather` and `scatter` use
    the same format on every back end: a flat uint8 tensor on the cache's device, with the bytes of
    [layers, tokens, 2 (keys, values), KV heads, head size].
    """

    shape: KvShape

    def gather(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None:
        """Copy the KV at `slots` out of the cache, into `rows`."""

    def scatter(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None:
        """Copy `rows` into the cache, at `slots`."""


# Each back end has its own array type. The CPU's is NumPy's, because wrapping every activation in a
# tensor would take a noticeable share of a small model's step.
Array = TypeVar("Array")
Other = TypeVar("Other")
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache", bound=KvCache)


@dataclass(frozen=True)
class Batch(Generic[Array]):
    """One step's tokens and attention metadata, with the sequences concatenated.

    Every array is int32.
    """

    token_ids: Array
    positions: Array
    last_visible_positions: Array
    """The last position that each token attends to.

    This is its own position, or the end of its image tile if attention there is bidirectional.
    """
    slots: Array
    """The cache slot for each token's KV (vLLM's `slot_mapping`)."""
    query_starts: Array
    """Each sequence's first row, followed by the total number of rows (`query_start_loc`)."""
    context_lengths: Array
    """Each sequence's length, including this step's tokens (`seq_lens`)."""
    block_tables: Array
    """[sequences, blocks]: the ids of each sequence's KV blocks."""
    decoding_sequences: int
    """The number of leading sequences that have one token (or none, as CUDA graph padding)."""
    longest_query: int
    """The most tokens that any one sequence has in this step."""

    def map(self, convert: Callable[[Array], Other]) -> "Batch[Other]":
        """Return a copy with `convert` applied to each array."""
        fields: dict[str, Any] = {
            name: value if isinstance(value, int) else convert(value)
            for name, value in vars(self).items()
        }
        return Batch(**fields)


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """The MLPs of one mixture-of-experts layer. The matrices come from `pack_experts`."""

    count: int
    gate_up: Matrix
    down: Matrix
    activation: GatedActivation


LayerStack = Callable[[Array, Batch[Array], Cache, Callable[[int], None]], Array]
"""Takes embeddings, the batch, the cache and `on_layer_stored`, and returns hidden states."""


class Kernels(Protocol[Array, Matrix, Cache]):
    """A kernel back end.

    Activations are [tokens, width]. A kernel may overwrite the activations that it is given.
    """

    device: torch.device
    dtype: torch.dtype
    """The dtype of the weights and the KV cache."""
    activation_dtype: torch.dtype
    quantized: bool
    """Matrix products round their weights and inputs to int8."""

    def use_threads(self, threads: int) -> None: ...

    def from_torch(self, tensor: torch.Tensor) -> Array: ...

    def to_torch(self, array: Array) -> torch.Tensor: ...

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """Copy an [outputs, inputs] weight into the form that `linear` and `embed` read."""

    def pack_experts(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """Copy an [experts, outputs, inputs] weight into the form that `run_experts` reads."""

    def new_cache(self, shape: KvShape, blocks: int) -> Cache: ...

    def record(self, layers: LayerStack[Array, Cache]) -> LayerStack[Array, Cache]:
        """Return `layers`, or an equivalent that replays its kernel calls without running Python.

        `layers` must therefore make the same calls for every batch, and touch activations only
        through kernels. In a decode-only step, a replay may delay every `on_layer_stored` call
        until the end.
        """

    def embed(self, token_ids: Array, table: Matrix) -> Array: ...

    def take_rows(self, x: Array, rows: Array) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def add_norm(
        self, x: Array, residual: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        """Return (RMSNorm(x + residual), x + residual)."""

    def add_layer_norm(
        self, x: Array, residual: Array | None, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]:
        """Return (LayerNorm(x + residual), x + residual)."""

    def norm_slices(self, x: Array, gains: Array, eps: float) -> Array:
        """RMS-normalize the leading slices of each row, as QK norm does for each head.

        `gains` is [slices, slice width]. The columns after the last slice are left unchanged.
        """

    def activate(self, x: Array, activation: Activation) -> Array: ...

    def gate(self, gate_up: Array, activation: GatedActivation) -> Array:
        """Return activation(first half) * second half."""

    def route(self, logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
        """Choose each token's experts. Return float32 weights and int32 ids, both [tokens, top_k].

        The weights are a softmax over the chosen logits if `renormalize`, or else over all of them.
        A token's ids are distinct and in range even if its logits are NaN, as padding's may be.
        """

    def run_experts(
        self, x: Array, weights: Array, expert_ids: Array, experts: Experts[Matrix]
    ) -> Array:
        """Return the weighted sum of each token's experts' outputs. `x` is left unchanged.

        `weights` and `expert_ids` are as `route` returns them. Only those experts are read.
        """

    def scale_queries(self, qkv: Array, width: int, scales: Array, batch: Batch[Array]) -> Array:
        """Multiply the first `width` columns of each token's row by `scales[its position]`."""

    def rotate_and_store(
        self, qkv: Array, rope: Array, batch: Batch[Array], cache: Cache, layer: int
    ) -> Array:
        """Apply RoPE, put keys and values in the cache, and return the queries for `attend`."""

    def attend(
        self,
        queries: Array,
        batch: Batch[Array],
        cache: Cache,
        layer: int,
        window: int = 0,
        sinks: Array | None = None,
    ) -> Array:
        """Paged attention: each token attends to the cached KV up to its last visible position.

        A sliding `window` includes the token itself. 0 means no window. `sinks` has a float32 score
        for each query head, which joins the softmax as a key whose value is zero.
        """
