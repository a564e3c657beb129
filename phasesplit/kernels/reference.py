"""The reference back end: plain torch, on any device. The others are checked against it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from phasesplit.core.activations import Activation, ClampedSwiglu, GatedActivation
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.kv_layout import STATE_STRIP_COLUMNS, KvLayout
from phasesplit.kernels.fp8 import decode_fp8, encode_fp8
from phasesplit.kernels.interface import Batch, DeltaNet, Experts, LayerStack
from phasesplit.kernels.kv_cache import KvCache, copy_slots, stored_dtype
from phasesplit.kernels.quantized_weight import Weight, dequantize

# Given a mask, torch may materialize all the scores, so queries go in slices of this many scores.
_MAX_SCORES = 1 << 24


class TorchMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def copy_of(
        cls, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> "TorchMatrix":
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True).contiguous()

        return cls(copy(weight), None if bias is None else copy(bias))


class TorchCache(KvCache):
    def __init__(
        self,
        layout: KvLayout,
        blocks: int,
        state_slots: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(layout, state_slots, device)
        self.page_strides = tuple(map(layout.pages_per_plane, layout.specs))
        plane_values = blocks * BLOCK_TOKENS * layout.plane_row_values
        dtype = stored_dtype(layout, dtype)
        self.is_fp8 = dtype == torch.uint8
        self.planes = torch.empty((layout.planes, plane_values), dtype=dtype, device=device)
        self.rows: dict[int, Tensor] = {}
        """By layer: [slots, 2 (keys, values), KV heads, head size]."""
        for layer, (spec, _, plane, page) in layout.places.items():
            rows = self.planes[plane].view(-1, 2, spec.kv_heads, spec.head_size)
            self.rows[layer] = rows[page * BLOCK_TOKENS :]

    def _copy_kv(self, layer: int, slots: Tensor, rows: Tensor, store: bool, heads: slice) -> None:
        copy_slots(self.rows[layer][:, :, heads], slots, rows, store)


class TorchKernels:
    """The operations that take no weight matrix. The CUDA back end inherits some of them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def to_torch(self, array: Tensor) -> Tensor:
        return array

    def new_cache(self, layout: KvLayout, blocks: int, state_slots: int = 0) -> TorchCache:
        return TorchCache(layout, blocks, state_slots, self.device, self.dtype)

    def record(self, layers: LayerStack[Tensor, TorchCache]) -> LayerStack[Tensor, TorchCache]:
        return layers

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return functional.rms_norm(total.float(), weight.shape, weight, eps).to(x.dtype), total

    def add_layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        normed = functional.layer_norm(total.float(), weight.shape, weight, bias, eps)
        return normed.to(x.dtype), total

    def norm_slices(self, x: Tensor, gains: Tensor, eps: float) -> Tensor:
        slices = x[:, : gains.numel()].unflatten(1, gains.shape)
        slices[:] = functional.rms_norm(slices.float(), gains.shape[1:], eps=eps) * gains
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation is Activation.GELU_TANH:
            return functional.gelu(x, approximate="tanh")
        return functional.silu(x)

    def gate(self, gate_up: Tensor, activation: GatedActivation) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        if isinstance(activation, ClampedSwiglu):
            limit = activation.limit
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
            return (gate * torch.sigmoid(activation.alpha * gate) * up).to(gate_up.dtype)
        return (self.activate(gate, activation) * up).to(gate_up.dtype)

    def gate_columns(
        self, gates: Tensor, activation: Activation, x: Tensor, first_column: int
    ) -> Tensor:
        columns = x[:, first_column : first_column + gates.shape[1]]
        return (self.activate(gates.float(), activation) * columns).to(gates.dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return (x * gates.float().sigmoid()).to(x.dtype)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return ((x.float() + y) * scale).to(x.dtype)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        chosen, ids = logits.float().topk(top_k)
        weights = chosen.softmax(1) if renormalize else logits.float().softmax(1).gather(1, ids)
        return weights, ids.int()

    def scale_queries(
        self, qkv: Tensor, width: int, scales: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        qkv[:, :width] *= scales[batch.positions, None]
        return qkv

    def rotate_and_store(
        self, qkv: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        (kv_heads, head_size, _), group, *_ = cache.layout.places[layer]
        heads: Tensor = qkv.unflatten(1, (-1, head_size))
        _rotate(heads[:, :-kv_heads], rope[batch.positions, None])
        rows = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
        cache.rows[layer][batch.slots[group]] = encode_fp8(rows) if cache.is_fp8 else rows
        return heads[:, : -2 * kv_heads]

    def rotate_queries(
        self, queries: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        heads: Tensor = queries.unflatten(1, (-1, cache.layout.places[layer].spec.head_size))
        _rotate(heads, rope[batch.positions, None])
        return heads

    def attend(
        self,
        queries: Tensor,
        batch: Batch[Tensor],
        cache: TorchCache,
        layer: int,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        blocks = cache.rows[layer].unflatten(0, (-1, BLOCK_TOKENS))
        tables = batch.block_tables[cache.layout.places[layer].group]
        starts = batch.query_starts.tolist()
        for sequence, length in enumerate(batch.context_lengths.tolist()):
            position = length - (starts[sequence + 1] - starts[sequence])
            first_block = max(0, position + 1 - window) // BLOCK_TOKENS if window else 0
            tokens = torch.arange(first_block * BLOCK_TOKENS, length, device=self.device)
            context = blocks[tables[sequence, first_block : blocks_for(length)]].flatten(0, 1)
            context = decode_fp8(context, self.dtype) if cache.is_fp8 else context
            keys, values = context[: len(tokens)].permute(1, 2, 0, 3)
            end, max_rows = starts[sequence + 1], max(1, _MAX_SCORES // (length * out.shape[1]))
            for first in range(starts[sequence], end, max_rows):
                rows = slice(first, min(first + max_rows, end))
                in_window = batch.positions[rows, None] - tokens < (window or length)
                visible = in_window & (tokens <= batch.last_visible_positions[rows, None])
                out[rows] = _attention(queries[rows], keys, values, visible, sinks)
        return out.flatten(1)

    def convolve(
        self, x: Tensor, net: DeltaNet[Tensor], batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        taps, channels = net.conv_weight.shape
        out = x.new_empty(len(x), channels)
        for rows, history in _states(batch, cache.states[layer][:, : (taps - 1) * channels]):
            inputs = torch.cat([history.view(-1, channels), x[rows, :channels].float()])
            total = (inputs.unfold(0, taps, 1) * net.conv_weight.T).sum(2)
            out[rows] = self.activate(total, net.activation)
            history[:] = inputs[len(inputs) + 1 - taps :].flatten()
        return out

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        net: DeltaNet[Tensor],
        batch: Batch[Tensor],
        cache: TorchCache,
        layer: int,
    ) -> Tensor:
        heads, size, width = net.value_heads, net.key_size, net.value_heads * net.value_size
        # Below, the dimensions after the token are those of the state: head, strip, key, column.
        qk = qkv[:, :-width].float().view(len(qkv), 2, net.key_heads, 1, size, 1)
        queries, keys = qk.repeat_interleave(heads // net.key_heads, dim=2).unbind(1)
        values = qkv[:, -width:].float().view(len(qkv), heads, -1, 1, STATE_STRIP_COLUMNS)
        b, a = gates[:, -2 * heads :].float().chunk(2, dim=1)
        decays = torch.exp(-net.decay_rates * functional.softplus(a + net.step_bias))
        betas, decays = b.sigmoid()[..., None, None, None], decays[..., None, None, None]
        out, first = qkv.new_empty(len(qkv), width), net.conv_weight[1:].numel()
        for rows, floats in _states(batch, cache.states[layer][:, first : first + size * width]):
            state = floats.view(heads, -1, size, STATE_STRIP_COLUMNS)
            for token in range(rows.start, rows.stop):
                state *= decays[token]
                delta = betas[token] * (values[token] - (keys[token] * state).sum(2, keepdim=True))
                state.addcmul_(keys[token], delta)
                out[token] = (queries[token] * state).sum(2).flatten()
        return out


class ReferenceKernels(TorchKernels):
    def pack(self, weight: Weight, bias: Tensor | None) -> TorchMatrix:
        return TorchMatrix.copy_of(dequantize(weight), bias, self.device, self.dtype)

    def pack_experts(self, weight: Weight, bias: Tensor | None) -> TorchMatrix:
        return self.pack(weight, bias)

    def embed(self, token_ids: Tensor, table: TorchMatrix) -> Tensor:
        return table.weight.index_select(0, token_ids)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def run_experts(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, experts: Experts[Tensor, TorchMatrix]
    ) -> Tensor:
        def linear(rows: Tensor, matrix: TorchMatrix, expert: int) -> Tensor:
            bias = None if matrix.bias is None else matrix.bias[expert]
            return functional.linear(rows, matrix.weight[expert], bias)

        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in expert_ids.unique().tolist():
            tokens, choices = torch.where(expert_ids == expert)
            gated = self.gate(linear(x[tokens], experts.gate_up, expert), experts.activation)
            out[tokens] += linear(gated, experts.down, expert) * weights[tokens, choices, None]
        return out.to(x.dtype)


def _states(batch: Batch[Tensor], states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each sequence's rows, and its target slot, set to the state that it starts from."""
    starts = batch.query_starts.tolist()
    for sequence, (source, target) in enumerate(batch.state_slots.tolist()):
        if starts[sequence] < starts[sequence + 1]:
            states[target] = states[source] if source >= 0 else 0
            yield slice(starts[sequence], starts[sequence + 1]), states[target]


def _rotate(heads: Tensor, angles: Tensor) -> None:
    """Apply RoPE in place to [tokens, heads, head size]."""
    cos, sin = angles.chunk(2, dim=2)
    low, high = (half[..., : cos.shape[2]] for half in heads.chunk(2, dim=2))
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """Queries are [tokens, heads, size], and keys and values are [KV heads, context, size]."""
    if sinks is not None:
        # A sink is one more key and value, both zero, whose score comes from an additive mask.
        keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
        context = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
        sink_scores = sinks[:, None, None].expand(-1, len(queries), 1)
        mask = torch.cat([context, sink_scores], dim=2).to(queries.dtype)
    return functional.scaled_dot_product_attention(
        queries[None].transpose(1, 2), keys[None], values[None], attn_mask=mask, enable_gqa=True
    )[0].transpose(0, 1)
