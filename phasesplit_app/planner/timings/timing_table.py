"""Reads a timing CSV in the format of Splitwise's simulator.

See github.com/Mutinifni/splitwise-sim.
"""

import contextlib
import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from phasesplit_app.files.lines import FileError
from phasesplit_app.files.tables import TableRow, plain_name, read_rows
from phasesplit_app.loadtest.workloads.workload import MAX_TOKENS
from phasesplit_app.planner.hardware import (
    GPU_STEP_TOKENS,
    USABLE_MEMORY_SHARE,
    Hardware,
    TimesSource,
)
from phasesplit_app.planner.step_times import Sample, StepTimeModel
from phasesplit_app.planner.timings.gpus import GPUS

DEFAULT_TENSOR_PARALLEL = 8
MAX_ROWS = 100_000

_SIZES = ("prompt_size", "batch_size", "token_size")
_TIMES = ("prompt_time", "token_time")
_COLUMNS = ("model", "hardware", "tensor_parallel", *_SIZES, *_TIMES)
# (bytes of weights, bytes of KV per token) at 16 bits. KV is layers x 2 x KV width x 2 bytes.
_MODELS = {
    "bloom176b": (352e9, 70 * 2 * 14_336 * 2),
    "llama270b": (138e9, 80 * 2 * 1024 * 2),
}
_GPU_PRICES = {name: GPUS[f"{name}-80gb"].price_per_hour for name in ("a100", "h100")}
_GPU_LINK_BYTES_PER_S = 25e9
_FAILED_RUN_RATIO = 0.5
"""A prefill that took under this share of a smaller one's time cannot have run in full."""
_FLAT_RATIO = 1.2


class Timings(NamedTuple):
    """The rows for one model, GPU and tensor-parallel degree."""

    prefills: list[Sample]
    decodes: list[Sample]
    context_tokens: int


def read_table(
    path: Path, model: str | None, hardware: str | None, tensor_parallel: int | None
) -> list[Hardware]:
    """Return the machine of this degree. With no degree, return the default and then the others."""
    model, hardware, by_degree = select_rows(path, model, hardware)
    gpus = tensor_parallel or DEFAULT_TENSOR_PARALLEL
    if not tensor_parallel and gpus not in by_degree:
        gpus = max(by_degree)
    if gpus not in by_degree:
        degrees = " or ".join(map(str, sorted(by_degree)))
        problem = f"it has {model} on {hardware} with --tensor-parallel {degrees}, and not {gpus}."
        raise FileError(path, None, problem)
    machines = [_machine(path, model, hardware, gpus, by_degree.pop(gpus))]
    for other, own_rows in () if tensor_parallel else sorted(by_degree.items()):
        with contextlib.suppress(FileError):  # Only the chosen degree's rows must be usable.
            machines.append(_machine(path, model, hardware, other, own_rows))
    return machines


def select_rows(
    path: Path, model: str | None, hardware: str | None
) -> tuple[str, str, dict[int, list[TableRow]]]:
    """Return the model and the hardware as the file spells them, and their rows by degree."""
    rows = []
    for row in read_rows(path, _COLUMNS):
        for name in _COLUMNS:
            row.require([name])
        rows.append(row)
        if len(rows) > MAX_ROWS:
            raise FileError(path, None, f"it exceeds the limit of {MAX_ROWS:,} rows.")
    if not rows:
        raise FileError(path, None, "it has no timings.")
    rows = _select(path, rows, "model", model)
    rows = _select(path, rows, "hardware", hardware)
    by_degree = defaultdict(list)
    for row in rows:
        by_degree[row.count("tensor_parallel", 1024)].append(row)
    return str(rows[0]["model"]), str(rows[0]["hardware"]), by_degree


def timings_of(rows: list[TableRow]) -> Timings:
    """Leave out failed runs. Splitwise's own file has some, at the largest batch on two GPUs."""
    runs, context_tokens = [], 0
    for row in rows:
        tokens, batch, new_tokens = (row.count(name, MAX_TOKENS) for name in _SIZES)
        prefill_s, token_s = (row.number(name, 1e-3, 1e7) / 1000 for name in _TIMES)
        prefill = Sample(batch * tokens, batch * tokens**2 / 2, prefill_s)
        runs.append((prefill, Sample(batch, batch * (tokens + new_tokens / 2), token_s)))
        context_tokens = max(context_tokens, tokens + new_tokens)
    failed, slowest_s = set(), 0.0
    for tokens, time_s in _median_times_s([prefill for prefill, _ in runs]).items():
        if time_s < slowest_s * _FAILED_RUN_RATIO:
            failed.add(tokens)
        slowest_s = max(slowest_s, time_s)
    prefills, decodes = zip(*(run for run in runs if run[0].tokens not in failed), strict=True)
    return Timings(list(prefills), list(decodes), context_tokens)


def _median_times_s(samples: list[Sample]) -> dict[int, float]:
    """By the number of tokens, in ascending order."""
    times_s = defaultdict(list)
    for tokens, _, seconds in sorted(samples):
        times_s[tokens].append(seconds)
    return {tokens: median(repeats) for tokens, repeats in times_s.items()}


def _shows_launch_floor(prefills: list[Sample]) -> bool:
    """Whether the two shortest prefills took equally long, though one is twice the size."""
    shortest = list(_median_times_s(prefills).items())[:2]
    (tokens, time_s), (more_tokens, more_s) = shortest[0], shortest[-1]
    return more_tokens >= 2 * tokens and more_s <= time_s * _FLAT_RATIO


def _machine(path: Path, model: str, hardware: str, gpus: int, rows: list[TableRow]) -> Hardware:
    prefills, decodes, context_tokens = timings_of(rows)
    if len({sample.tokens for sample in decodes}) < 2:
        raise FileError(path, None, f"{model} on {hardware} needs rows of two batch sizes or more.")
    weights_bytes, token_bytes = _MODELS.get(plain_name(model), (0, 0))
    gibibytes = re.search(r"(\d{1,3})\s?gb", hardware.casefold())
    memory_bytes = gpus * (int(gibibytes[1]) << 30) * USABLE_MEMORY_SHARE if gibibytes else 0
    prices = (price * gpus for gpu, price in _GPU_PRICES.items() if gpu in hardware.casefold())
    price = next(prices, 0)
    return Hardware(
        hardware,
        model,
        StepTimeModel(prefills, decodes, _shows_launch_floor(prefills)),
        context_tokens,
        GPU_STEP_TOKENS,
        max(0, int((memory_bytes - weights_bytes) / token_bytes)) if token_bytes else 0,
        token_bytes,
        gpus * _GPU_LINK_BYTES_PER_S,
        price or 1,
        gpus,
        engine_flags={"--tensor-parallel": str(gpus)} if gpus > 1 else {},
        step_times_source=TimesSource.CSV,
        price_is_known=bool(price),
    )


def _select(path: Path, rows: list[TableRow], column: str, wanted: str | None) -> list[TableRow]:
    """Keep the rows whose `column` is `wanted`, which may be None if there is only one value."""
    names = {plain_name(str(row[column])): str(row[column]) for row in rows}
    if wanted is None and len(names) == 1:
        return rows
    if wanted is None or plain_name(wanted) not in names:
        problem = f"it has no {column} {wanted!r}" if wanted else f"choose a --{column}"
        listed = ", ".join(name[:60] for name in sorted(names.values())[:20])
        raise FileError(path, None, f"{problem}. It has {listed}.")
    return [row for row in rows if plain_name(str(row[column])) == plain_name(wanted)]
