"""Mixture of experts: routing, and matrix products over tokens that are grouped by expert.

Each token's row is copied once for each of its experts, into an array sorted by expert. An expert's
rows are then an ordinary matrix product, which reads its weights once. A row's result does not
depend on its neighbours, and a token's experts are summed in order of rank, so results stay
batch-invariant. The groups are computed by a kernel, so a recording serves any routing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from phasesplit.core.activations import GatedActivation
from phasesplit.kernels.cpu.jit import Floats, Ints, Stored
from phasesplit.kernels.cpu.parallel import launch
from phasesplit.kernels.cpu.parallel.launch import Array, Grid, Launches, Task, call_kernel
from phasesplit.kernels.cpu.pointwise import TASK_ROWS
from phasesplit.kernels.cpu.primitives import (
    at,
    exp,
    pointer_to,
    reduce_max,
    reduce_sum,
)
from phasesplit.kernels.cpu.products.launcher import ProductKernels
from phasesplit.kernels.cpu.products.packing import PackedMatrix
from phasesplit.kernels.cpu.tile import TILE_COLUMNS
from phasesplit.kernels.interface import Experts

_ALL_ROWS = 1 << 40
"""As a grid's `task_rows`, gives each task every row."""
_MAX_PRODUCT_TASKS = 512
# The table of groups starts with their count. Then it has these fields for each chosen expert.
_EXPERT, _FIRST_ROW, _END_ROW, _GROUP_FIELDS = range(4)


@dataclass(frozen=True)
class ExpertKernels:
    """Launches this module's kernels."""

    products: ProductKernels
    gate: Callable[[Array, GatedActivation], Array]

    def route(self, logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
        tokens, experts = logits.shape
        weights = self.products.empty(tokens, top_k)
        ids = self.products.empty(tokens, top_k, dtype=np.int32)
        grid = Grid(logits, TASK_ROWS, scratch_floats=experts)
        self.products.launch(route, grid, logits, experts, top_k, renormalize, weights, ids)
        return weights, ids

    def run(
        self, x: Array, weights: Array, ids: Array, experts: Experts[Array, PackedMatrix]
    ) -> Array:
        (tokens, top_k), count = ids.shape, experts.count
        rows = self.products.empty(tokens, top_k, dtype=np.int32)
        groups = self.products.empty(1 + count * _GROUP_FIELDS, dtype=np.int32)
        grid = Grid(ids, _ALL_ROWS, scratch_floats=count)
        self.products.launch(group_by_expert, grid, ids, top_k, count, rows, groups)

        inputs = self.products.inputs(x, experts.gate_up)
        grouped = self.products.empty(tokens * top_k, inputs.shape[1], dtype=inputs.dtype)
        self.products.launch(
            copy_rows, Grid(x, TASK_ROWS), inputs, inputs.shape[1], rows, top_k, grouped
        )
        grouped = self._multiply(grouped, groups, experts.gate_up, count)
        grouped = experts.before_down(self.gate(grouped, experts.activation))
        grouped = self.products.inputs(grouped, experts.down)
        grouped = self._multiply(grouped, groups, experts.down, count)

        width = experts.down.outputs
        out = self.products.empty(tokens, width)
        self.products.launch(combine, Grid(x, TASK_ROWS), grouped, width, rows, weights, top_k, out)
        return out

    def _multiply(self, x: Array, groups: Array, matrix: PackedMatrix, experts: int) -> Array:
        out = self.products.empty(len(x), matrix.outputs)
        tasks = min(experts * -(-matrix.outputs // TILE_COLUMNS), _MAX_PRODUCT_TASKS)
        function, grid, arguments = self.products.product(x, matrix, out)
        product = launch.encode(function, grid, arguments)
        all_rows = Grid(x, _ALL_ROWS, tasks, grid.scratch_floats)
        sizes = grid.task_rows, grid.columns
        self.products.launch(multiply_groups, all_rows, tasks, groups, product, *sizes)
        return out


def route(
    task: Task,
    logits: Floats,
    experts: int,
    top_k: int,
    renormalize: bool,
    weights: Floats,
    ids: Ints,
) -> None:
    """Choose the largest logits in descending order. Of equal ones, the lowest id comes first."""
    shares = task.scratch
    for token in range(task.first_row, task.end_row):
        row, own_weights = at(logits, token * experts), at(weights, token * top_k)
        largest = reduce_max(row, experts)
        for expert in range(experts):
            shares[expert] = exp(row[expert] - largest)
        total = reduce_sum(shares, experts)
        for rank in range(top_k):
            best, best_logit = -1, largest
            for expert in range(experts):
                if shares[expert] != -1 and (best < 0 or row[expert] > best_logit):
                    best, best_logit = expert, row[expert]
            ids[token * top_k + rank], own_weights[rank] = best, shares[best]
            shares[best] = -1  # Marks it as chosen.
        if renormalize:
            total = reduce_sum(own_weights, top_k)
        for rank in range(top_k):
            own_weights[rank] /= total


def group_by_expert(
    task: Task, ids: Ints, top_k: int, experts: int, rows: Ints, groups: Ints
) -> None:
    """A counting sort, as one task. `rows` gets the sorted position of each item of `ids`."""
    counts, choices = pointer_to(np.int32, task.scratch), task.end_row * top_k
    for expert in range(experts):
        counts[expert] = 0
    for choice in range(choices):
        rows[choice] = counts[ids[choice]]
        counts[ids[choice]] += 1
    chosen = first_row = 0
    for expert in range(experts):
        end_row = first_row + counts[expert]
        if end_row > first_row:
            group = at(groups, 1 + chosen * _GROUP_FIELDS)
            group[_EXPERT], group[_FIRST_ROW], group[_END_ROW] = expert, first_row, end_row
            chosen += 1
        counts[expert], first_row = first_row, end_row
    groups[0] = chosen
    for choice in range(choices):
        rows[choice] += counts[ids[choice]]


def copy_rows(task: Task, x: Stored, width: int, rows: Ints, top_k: int, out: Stored) -> None:
    for choice in range(task.first_row * top_k, task.end_row * top_k):
        source, target = at(x, choice // top_k * width), at(out, rows[choice] * width)
        for index in range(width):
            target[index] = source[index]


def multiply_groups(
    task: Task, tasks: int, groups: Ints, product: Launches, task_rows: int, tiles: int
) -> None:
    """Run `product`, the launch of any matrix product, on each group with its expert's weights.

    A work item is one group's rows by one of its expert's `tiles`. The grid is fixed, and the
    number of items is not. Spreading them evenly over the tasks gives each thread an equal range of
    them, whichever experts were chosen.
    """
    items = groups[0] * tiles
    for item in range(task.column * items // tasks, (task.column + 1) * items // tasks):
        group = at(groups, 1 + item // tiles * _GROUP_FIELDS)
        column = group[_EXPERT] * tiles + item % tiles
        for first_row in range(np.int64(group[_FIRST_ROW]), group[_END_ROW], task_rows):
            end_row = min(first_row + task_rows, group[_END_ROW])
            call_kernel(product, Task(first_row, end_row, column, task.scratch))


def combine(
    task: Task, grouped: Floats, width: int, rows: Ints, weights: Floats, top_k: int, out: Floats
) -> None:
    """Sum each token's rows, times their routing weights."""
    for token in range(task.first_row, task.end_row):
        target = at(out, token * width)
        for index in range(width):
            target[index] = 0
        for choice in range(token * top_k, (token + 1) * top_k):
            source, weight = at(grouped, rows[choice] * width), weights[choice]
            for index in range(width):
                target[index] += source[index] * weight
