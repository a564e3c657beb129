"""Mixture of experts in Triton: routing, and a grouped matrix product.

A *choice* is one of a token's experts, numbered token * top_k + rank. One kernel lists the choices
of each expert. Each program of the product then finds its expert and its rows from those lists, on
the device. So every grid depends only on the number of tokens, and can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from phasesplit.core.activations import GatedActivation
from phasesplit.kernels.cuda.attention import find_owner
from phasesplit.kernels.cuda.quantized_matrix import QuantizedMatrix, multiply_tile
from phasesplit.kernels.interface import Experts
from phasesplit.kernels.reference import TorchMatrix

_FEW_TOKENS = 64
"""Up to this many tokens, an expert has few rows, and the product uses the shortest tile."""
_BLOCK = 1024

CudaMatrix = TorchMatrix | QuantizedMatrix


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    blocks = next_power_of_2(experts), next_power_of_2(top_k)
    choose_experts[(tokens,)](
        logits, weights, ids, experts, top_k, renormalize, *blocks, num_warps=1
    )
    return weights, ids


def run_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts[Tensor, CudaMatrix],
    gate: Callable[[Tensor, GatedActivation], Tensor],
) -> Tensor:
    (tokens, top_k), count = ids.shape, experts.count
    # A token chooses an expert at most once, so a list has at most `tokens` choices.
    lists, lengths = ids.new_empty(count, tokens), ids.new_empty(count)
    list_choices[(count,)](ids, lists, lengths, tokens, top_k, _BLOCK)

    def multiply(rows: Tensor, choices_per_row: int, matrix: CudaMatrix) -> Tensor:
        inputs, block_inputs = rows.shape[1], 128 // rows.itemsize
        if isinstance(matrix, QuantizedMatrix):
            # With few rows, a deeper tile keeps enough of the smaller weights' bytes in flight.
            arguments = matrix.kernel_arguments(block_inputs * (2 if tokens <= _FEW_TOKENS else 1))
            rows, outputs = matrix.in_column_order(rows), matrix.outputs
        else:
            arguments = {"weight": matrix.weight, "BLOCK_INPUTS": block_inputs}
            outputs = matrix.weight.shape[1]
        choices, block_rows = tokens * top_k, 16 if tokens <= _FEW_TOKENS else 64
        block_outputs = 64 if tokens <= _FEW_TOKENS else 128
        out = rows.new_empty(choices, outputs)
        # Each chosen expert may end in a tile that is not full.
        row_tiles = min(choices, choices // block_rows + count)
        multiply_groups[cdiv(outputs, block_outputs), row_tiles](
            rows,
            matrix.bias,
            out,
            lists,
            lengths,
            tokens,
            inputs,
            outputs,
            EXPERTS=count,
            CHOICES_PER_ROW=choices_per_row,
            BLOCK_EXPERTS=next_power_of_2(count),
            BLOCK_ROWS=block_rows,
            BLOCK_OUTPUTS=block_outputs,
            **arguments,
            num_warps=4,
            num_stages=3,
        )
        return out

    gated = gate(multiply(x, top_k, experts.gate_up), experts.activation)
    out, width = torch.empty_like(x), x.shape[1]
    by_choice = multiply(gated, 1, experts.down)
    combine[tokens, cdiv(width, _BLOCK)](by_choice, weights, out, width, top_k, _BLOCK)
    return out


@triton.jit
def choose_experts(
    logits: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program per token."""
    token = tl.program_id(0).to(tl.int64)
    experts, ranks = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_K)
    row = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, 0).to(tl.float32)
    # -inf marks what cannot be chosen, so make every logit finite. A padding row may hold anything.
    row = tl.where(tl.abs(row) < 1e30, row, -1e30)
    row = tl.where(experts < EXPERTS, row, float("-inf"))
    largest = tl.max(row)
    total = tl.sum(tl.exp(row - largest))
    shares, chosen = tl.zeros((BLOCK_K,), tl.float32), tl.zeros((BLOCK_K,), tl.int32)
    for rank in range(TOP_K):
        logit = tl.max(row)
        best = tl.min(tl.where(row == logit, experts, BLOCK_EXPERTS))
        shares = tl.where(ranks == rank, tl.exp(logit - largest), shares)
        chosen = tl.where(ranks == rank, best, chosen)
        row = tl.where(experts == best, float("-inf"), row)
    if RENORMALIZE:
        total = tl.sum(shares)
    tl.store(weights + token * TOP_K + ranks, shares / total, ranks < TOP_K)
    tl.store(ids + token * TOP_K + ranks, chosen, ranks < TOP_K)


# `tokens` varies between steps. Specializing on its value would cause recompilation.
@triton.jit(do_not_specialize=["tokens"])
def list_choices(
    ids: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes the choices of one expert to its row of `lists`, in order."""
    expert = tl.program_id(0)
    length = tl.zeros((), tl.int32)
    for first in range(0, tokens * TOP_K, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = tl.load(ids + choices, choices < tokens * TOP_K, -1) == expert
        places = length + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(lists + expert * tokens + places, choices, is_own)
        length += tl.sum(is_own.to(tl.int32))
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["tokens"])
def multiply_groups(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    row_scales: tl.tensor = None,
    scales: tl.tensor = None,
    offsets: tl.tensor = None,
    row_stride: tl.tensor = None,
    all_rows: tl.tensor = None,
    CODE_TYPE: tl.constexpr = None,
    GROUP_SIZE: tl.constexpr = None,
    THREAD_COLUMNS: tl.constexpr = None,
) -> None:
    """out[choice] = its expert's weight times x[choice // CHOICES_PER_ROW], plus the bias if any.

    Each program computes one tile of one expert's choices. Programs with no work exit. The
    optional arguments are those of a `QuantizedMatrix`.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    all_lengths = tl.load(lengths + experts, experts < EXPERTS, 0)
    expert, tile = find_owner((all_lengths + BLOCK_ROWS - 1) // BLOCK_ROWS, tl.program_id(1))
    if expert < EXPERTS:
        places = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        is_real = places < tl.load(lengths + expert)
        choices = tl.load(lists + expert * tokens + places, is_real, 0).to(tl.int64)
        columns = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        in_bounds = columns < outputs
        weight_rows = expert.to(tl.int64) * outputs + columns
        x_rows = x + choices // CHOICES_PER_ROW * inputs
        if CODE_TYPE is None:
            depths = tl.arange(0, BLOCK_INPUTS)
            a = x_rows[:, None] + depths[None, :]
            b = weight + weight_rows[None, :] * inputs + depths[:, None]
            acc = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
            for first in range(0, inputs, BLOCK_INPUTS):
                in_depth = depths < inputs - first
                rows = tl.load(a + first, is_real[:, None] & in_depth[None, :], 0)
                weights = tl.load(b + first, in_depth[:, None] & in_bounds[None, :], 0)
                acc = tl.dot(rows, weights, acc, input_precision="ieee")
        else:
            acc = multiply_tile(
                x_rows, is_real, inputs, 0, inputs,
                weight, row_scales, scales, offsets, row_stride, all_rows, weight_rows, in_bounds,
                CODE_TYPE, GROUP_SIZE, THREAD_COLUMNS, BLOCK_INPUTS,
            )  # fmt: skip
        if bias is not None:
            acc += tl.load(bias + weight_rows, in_bounds, 0).to(tl.float32)[None, :]
        targets = out + choices[:, None] * outputs + columns[None, :]
        tl.store(targets, acc, is_real[:, None] & in_bounds[None, :])


@triton.jit
def combine(
    by_choice: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum each token's rows, times their routing weights."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        row = tl.load(by_choice + choice * width + columns, columns < width, 0)
        total += row.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * width + columns, total, columns < width)
