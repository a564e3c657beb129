"""The interface of a kernel back end, as the decoder and KV transfer use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch

from phasesplit.core.activations import Activation, GatedActivation
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sharding import Shard
from phasesplit.kernels.kv_cache import KvCache
from phasesplit.kernels.quantized_weight import Weight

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
    """[layer groups, tokens]: the cache slot for each token's KV (vLLM's `slot_mapping`)."""
    query_starts: Array
    """Each sequence's first row, followed by the total number of rows (`query_start_loc`)."""
    context_lengths: Array
    """Each sequence's length, including this step's tokens (`seq_lens`)."""
    block_tables: Array
    """[layer groups, sequences, blocks]: each sequence's pages.

    A block before the window has a negative entry, and must not be read.
    """
    state_slots: Array
    """[sequences, 2]: the slot from which recurrent layers read a sequence's state, or a negative
    number for a state of zeros, and the slot to which they write it."""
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
class Experts(Generic[Array, Matrix]):
    """The MLPs of one mixture-of-experts layer. The matrices come from `pack_experts`."""

    count: int
    gate_up: Matrix
    down: Matrix
    activation: GatedActivation
    before_down: Callable[[Array], Array] = lambda x: x
    """Applied to the down projection's input. An exact `Collectives` gathers its columns here."""


@dataclass(frozen=True)
class DeltaNet(Generic[Array]):
    """The shape and the float32 parameters of one Gated DeltaNet layer's state kernels.

    A sequence's state has the same layout on every back end. First comes the convolution's history,
    [taps - 1, channels], oldest first. Then come the delta rule's matrices, one [key size, value
    size] for each value head. They are cut into strips of `STATE_STRIP_COLUMNS` columns, and stored
    as [value heads, strips, key size, columns].
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    activation: Activation
    conv_weight: Array
    """[taps, channels], oldest tap first. The channels are the queries, keys and values."""
    decay_rates: Array
    """exp(`A_log`), for each value head."""
    step_bias: Array
    """`dt_bias`, for each value head."""


class Collectives(Protocol[Array]):
    """Communication among the ranks of a tensor-parallel worker, which all make the same calls."""

    shard: Shard
    is_exact: bool
    """Results must not depend on the degree, so no sum may be split among the ranks."""

    def all_gather(self, x: Array, parts: Sequence[range], in_place: bool = False) -> Array:
        """Put the ranks' columns side by side. `parts` has each rank's place in the result.

        With `in_place`, the result may be memory that the ranks share, which saves a copy. It must
        then only be read, and only until the next collective, which must not be `in_place`.
        """

    def all_reduce(self, x: Array) -> Array:
        """Sum `x` over the ranks. It is not called if `is_exact`."""

    def release(self) -> None:
        """From another thread: stop waiting for ranks that are gone."""


LayerStack = Callable[[Array, Batch[Array], Cache, Callable[[int], None]], Array]
"""Takes embeddings, the batch, the cache and `on_layer_stored`, and returns hidden states."""


class Kernels(Protocol[Array, Matrix, Cache]):
    """A kernel back end.

    Activations are [tokens, width]. A kernel may overwrite the activations that it is given.
    """

    device: torch.device
    dtype: torch.dtype
    """The dtype of unquantized weights and KV."""
    activation_dtype: torch.dtype

    def use_threads(self, threads: int) -> None: ...

    def from_torch(self, tensor: torch.Tensor) -> Array: ...

    def to_torch(self, array: Array) -> torch.Tensor: ...

    def pack(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """Copy an [outputs, inputs] weight into the form that `linear` and `embed` read."""

    def pack_experts(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """Copy an [experts, outputs, inputs] weight into the form that `run_experts` reads."""

    def new_cache(self, layout: KvLayout, blocks: int, state_slots: int = 0) -> Cache: ...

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

    def gate_columns(
        self, gates: Array, activation: Activation, x: Array, first_column: int
    ) -> Array:
        """Return activation(gates) * as many columns of `x`. `x` is left unchanged."""

    def sigmoid_gate(self, x: Array, gates: Array) -> Array:
        """Return x * sigmoid(gates). `gates` has the width of `x`, or one column."""

    def add(self, x: Array, y: Array, scale: float) -> Array:
        """Return (x + y) * scale."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """Return cap * tanh(x / cap)."""

    def route(self, logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
        """Choose each token's experts. Return float32 weights and int32 ids, both [tokens, top_k].

        The weights are a softmax over the chosen logits if `renormalize`, or else over all of them.
        A token's ids are distinct and in range even if its logits are NaN, as padding's may be.
        """

    def run_experts(
        self, x: Array, weights: Array, expert_ids: Array, experts: Experts[Array, Matrix]
    ) -> Array:
        """Return the weighted sum of each token's experts' outputs. `x` is left unchanged.

        `weights` and `expert_ids` are as `route` returns them. Only those experts are read.
        """

    def scale_queries(self, qkv: Array, width: int, scales: Array, batch: Batch[Array]) -> Array:
        """Multiply the first `width` columns of each token's row by `scales[its position]`."""

    def rotate_and_store(
        self, qkv: Array, rope: Array, batch: Batch[Array], cache: Cache, layer: int
    ) -> Array:
        """Apply RoPE, put keys and values in the cache, and return the queries for `attend`.

        `rope` has a row of cosines and then sines for each position. Pair `i` is the dimensions `i`
        and `i + head size / 2`. The pairs for which the row has no angle are not rotated.
        """

    def rotate_queries(
        self, queries: Array, rope: Array, batch: Batch[Array], cache: Cache, layer: int
    ) -> Array:
        """The same for queries alone, which will attend to the KV that `layer` has stored."""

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

    def convolve(
        self, x: Array, net: DeltaNet[Array], batch: Batch[Array], cache: Cache, layer: int
    ) -> Array:
        """Return the activation of a causal convolution over each leading column of `x`.

        It continues from the history in each sequence's state, and stores the new history. `x` is
        left unchanged. Like `delta_rule`, it touches no state of a sequence that has no tokens.
        """

    def delta_rule(
        self,
        qkv: Array,
        gates: Array,
        net: DeltaNet[Array],
        batch: Batch[Array],
        cache: Cache,
        layer: int,
    ) -> Array:
        """Update each value head's matrix S token by token, and return each token's q S.

        The last columns of `gates` hold b for each value head, and then a. A token first multiplies
        S by exp(-decay rate * softplus(a + step bias)), and then adds sigmoid(b) k' (v - k S).
        """
