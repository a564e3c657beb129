"""The reference back end: plain torch, on any device. The others are checked against it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from phasesplit.core.activations import Activation, ClampedSwiglu, GatedActivation
from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.kernels.interface import Batch, Experts, KvShape, LayerStack

# Given a mask, torch may materialize all the scores, so queries go in slices of this many scores.
_MAX_SCORES = 1 << 24


class TorchMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class TorchCache:
    def __init__(self, shape: KvShape, blocks: int, device: torch.device) -> None:
        self.shape = shape
        self._row_shape = (2, shape.kv_heads, shape.head_size)
        self.rows = torch.empty(
            (shape.layers, blocks * BLOCK_TOKENS, *self._row_shape),
            dtype=shape.dtype,
            device=device,
        )

    def gather(self, layers: range, slots: Tensor, rows: Tensor) -> None:
        for layer, out in zip(layers, self._by_layer(rows, len(slots)), strict=True):
            torch.index_select(self.rows[layer], 0, slots, out=out)

    def scatter(self, layers: range, slots: Tensor, rows: Tensor) -> None:
        for layer, source in zip(layers, self._by_layer(rows, len(slots)), strict=True):
            self.rows[layer].index_copy_(0, slots.long(), source)

    def _by_layer(self, rows: Tensor, tokens: int) -> Tensor:
        return rows.view(self.shape.dtype).view(-1, tokens, *self._row_shape)


class ReferenceKernels:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.quantized = False

    def use_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def to_torch(self, array: Tensor) -> Tensor:
        return array

    def pack(self, weight: Tensor, bias: Tensor | None) -> TorchMatrix:
        def copy_of(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.dtype, copy=True)

        return TorchMatrix(copy_of(weight), None if bias is None else copy_of(bias))

    def pack_experts(self, weight: Tensor, bias: Tensor | None) -> TorchMatrix:
        return self.pack(weight.contiguous(), None if bias is None else bias.contiguous())

    def new_cache(self, shape: KvShape, blocks: int) -> TorchCache:
        return TorchCache(shape, blocks, self.device)

    def record(self, layers: LayerStack[Tensor, TorchCache]) -> LayerStack[Tensor, TorchCache]:
        return layers

    def embed(self, token_ids: Tensor, table: TorchMatrix) -> Tensor:
        return table.weight.index_select(0, token_ids)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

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

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        chosen, ids = logits.float().topk(top_k)
        weights = chosen.softmax(1) if renormalize else logits.float().softmax(1).gather(1, ids)
        return weights, ids.int()

    def run_experts(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, experts: Experts[TorchMatrix]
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

    def scale_queries(
        self, qkv: Tensor, width: int, scales: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        qkv[:, :width] *= scales[batch.positions, None]
        return qkv

    def rotate_and_store(
        self, qkv: Tensor, rope: Tensor, batch: Batch[Tensor], cache: TorchCache, layer: int
    ) -> Tensor:
        kv_heads = cache.shape.kv_heads
        heads: Tensor = qkv.unflatten(1, (-1, cache.shape.head_size))
        cos, sin = rope[batch.positions, None].chunk(2, dim=2)
        low, high = heads[:, :-kv_heads].float().chunk(2, dim=2)
        heads[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)
        cache.rows[layer, batch.slots] = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
        return heads[:, : -2 * kv_heads]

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
        starts = batch.query_starts.tolist()
        for sequence, length in enumerate(batch.context_lengths.tolist()):
            context = blocks[batch.block_tables[sequence, : blocks_for(length)]].flatten(0, 1)
            keys, values = context[:length].permute(1, 2, 0, 3)
            end, max_rows = starts[sequence + 1], max(1, _MAX_SCORES // (length * out.shape[1]))
            for first in range(starts[sequence], end, max_rows):
                rows = slice(first, min(first + max_rows, end))
                tokens = torch.arange(length, device=self.device)
                in_window = batch.positions[rows, None] - tokens < (window or length)
                visible = in_window & (tokens <= batch.last_visible_positions[rows, None])
                out[rows] = _attention(queries[rows], keys, values, visible, sinks)
        return out.flatten(1)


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
