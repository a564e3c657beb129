"""What the decoder and the KV transfer ask of a kernel back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch

from phasesplit.core.activations import Activation
from phasesplit.core.blocks import BLOCK_TOKENS


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        """The keys and values of one token in one layer."""
        return 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * self.layers * self.row_bytes


class KvCache(Protocol):
    """Paged KV in a back end's own layout. Free slots may hold anything, NaN included.

    Rows enter and leave as the bytes of [layers, tokens, keys then values, KV heads, head size],
    in a flat uint8 tensor on the cache's device. Slot `s` is in block `s // BLOCK_TOKENS`.
    """

    shape: KvShape

    def gather(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None: ...

    def scatter(self, layers: range, slots: torch.Tensor, rows: torch.Tensor) -> None: ...


# The CPU kernels pass NumPy arrays between them: wrapping each in a tensor would cost a
# noticeable share of a small model's step.
Array = TypeVar("Array")
Other = TypeVar("Other")
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache", bound=KvCache)


@dataclass(frozen=True)
class Batch(Generic[Array]):
    """One step's tokens, sequence after sequence. Every array is int32."""

    token_ids: Array
    positions: Array
    last_visible_positions: Array
    """The last position that each token sees: its own, or the end of its image."""
    slots: Array
    """Where each token's KV goes."""
    query_starts: Array
    """Each sequence's first row, and then the number of rows."""
    context_lengths: Array
    """Each sequence's tokens in the cache, this step's included."""
    block_tables: Array
    decoding_sequences: int
    """How many sequences at the front have a single token, or none if they are padding."""
    longest_query: int

    def map(self, convert: Callable[[Array], Other]) -> "Batch[Other]":
        fields: dict[str, Any] = {
            name: value if isinstance(value, int) else convert(value)
            for name, value in vars(self).items()
        }
        return Batch(**fields)


LayerStack = Callable[[Array, Batch[Array], Cache, Callable[[int], None]], Array]
"""Takes embeddings, the batch, the cache and `on_layer_stored`, and returns hidden states."""


class Kernels(Protocol[Array, Matrix, Cache]):
    """Activations are [tokens, width]. A kernel may overwrite the activations that it is given."""

    device: torch.device
    dtype: torch.dtype
    """Of weights and KV."""
    activation_dtype: torch.dtype

    def use_threads(self, threads: int) -> None: ...

    def from_torch(self, tensor: torch.Tensor) -> Array: ...

    def to_torch(self, array: Array) -> torch.Tensor: ...

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """Copy an [outputs, inputs] weight into the form that `linear` and `embed` read."""

    def new_cache(self, shape: KvShape, blocks: int) -> Cache: ...

    def record(self, layers: LayerStack[Array, Cache]) -> LayerStack[Array, Cache]:
        """Return `layers`, or an equivalent that replays its kernel calls without running it.

        So `layers` must make the same calls for every batch, and touch activations only through
        kernels. If every sequence has one token, all layers may be reported as stored at the end.
        """

    def embed(self, token_ids: Array, table: Matrix) -> Array: ...

    def take_rows(self, x: Array, rows: Array) -> Array: ...

    def linear(self, x: Array, matrix: Matrix) -> Array: ...

    def add_norm(
        self, x: Array, residual: Array | None, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        """Return the RMS norm of x + residual, and that sum."""

    def add_layer_norm(
        self, x: Array, residual: Array | None, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]:
        """Return the layer norm of x + residual, and that sum."""

    def norm_slices(self, x: Array, gains: Array, eps: float) -> Array:
        """RMS-norm the first slices of each row, one for each row of `gains` and as wide."""

    def activate(self, x: Array, activation: Activation) -> Array: ...

    def gate(self, gate_up: Array, activation: Activation) -> Array:
        """Return activation(first half) * second half."""

    def rotate_and_store(
        self, qkv: Array, rope: Array, batch: Batch[Array], cache: Cache, layer: int
    ) -> Array:
        """Apply RoPE, put keys and values in the cache, and return the queries for `attend`."""

    def attend(
        self, queries: Array, batch: Batch[Array], cache: Cache, layer: int, window: int = 0
    ) -> Array:
        """Attention over the cached KV, up to each horizon. A window counts the token itself."""
