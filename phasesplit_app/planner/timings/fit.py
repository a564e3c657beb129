"""Fits the estimates' efficiencies to Splitwise's timings, and measures their errors there."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from phasesplit.core.activations import Activation
from phasesplit.core.step_cost import StepWork
from phasesplit.engine.settings import EngineSettings
from phasesplit.model.config import ModelConfig
from phasesplit.model.layer_config import AttentionConfig, LayerConfig, MlpConfig
from phasesplit.model.rope import Rope
from phasesplit_app.planner.timings.gpus import GPUS
from phasesplit_app.planner.timings.roofline import Efficiencies, Roofline
from phasesplit_app.planner.timings.timing_table import select_rows, timings_of

MEASURED_GPUS = ("a100-80gb", "h100-80gb")
_SHARES = np.arange(2, 19) / 20
"""The efficiencies to try: 10% to 90%. Above that, a fit would only be hiding another error."""
_LAYER_TIMES_S = np.arange(61) * 1e-5


def _dense(
    layers: int, hidden: int, heads: int, kv_heads: int, inner: int, vocab: int, tied: bool
) -> ModelConfig:
    attention = AttentionConfig(
        heads, kv_heads, hidden // heads, 0, Rope("default", 1e4), False, False
    )
    layer = LayerConfig(attention, MlpConfig(inner, Activation.SILU))
    return ModelConfig(vocab, hidden, (layer,) * layers, 1e-5, 1 << 20, tied, None, "float16")


MEASURED_MODELS = {
    "llama2-70b": _dense(80, 8192, 64, 8, 28_672, 32_000, tied=False),
    # Its MLP has two matrices of 4 x hidden columns. These three have as many weights.
    "bloom-176b": _dense(70, 14_336, 112, 112, 8 * 14_336 // 3, 250_880, tied=True),
}


class Measurement(NamedTuple):
    """The median of the repeats of one step."""

    model: str
    gpu: str
    tensor_parallel: int
    work: StepWork
    seconds: float

    def roofline(self, *efficiencies: Efficiencies) -> Roofline:
        settings = EngineSettings(tensor_parallel=self.tensor_parallel)
        return Roofline(MEASURED_MODELS[self.model], settings, GPUS[self.gpu], *efficiencies)


def read_measurements(path: Path, model: str) -> list[Measurement]:
    repeats = defaultdict(list)
    for gpu in MEASURED_GPUS:
        for degree, rows in select_rows(path, model, gpu)[2].items():
            prefills, decodes, _ = timings_of(rows)
            for tokens, pairs, seconds in prefills:
                repeats[gpu, degree, StepWork(1, tokens, pairs, 0, 0)].append(seconds)
            for batch, pairs, seconds in decodes:
                repeats[gpu, degree, StepWork(1, 0, 0, batch, round(pairs))].append(seconds)
    return [Measurement(model, *step, median(times_s)) for step, times_s in repeats.items()]


def fit(measurements: Sequence[Measurement]) -> Efficiencies:
    """Find the one set of efficiencies, for all GPUs, with the least mean |log(error)|."""
    terms = np.array([np.divide(m.roofline().ideal(m.work), m.seconds) for m in measurements])

    def best_with(shares: tuple[float, ...]) -> tuple[float, Efficiencies]:
        ratios = terms[:, :3] @ np.reciprocal(shares) + np.outer(_LAYER_TIMES_S, terms[:, 3])
        losses = np.abs(np.log(ratios)).mean(axis=1)
        layer_s = round(_LAYER_TIMES_S[losses.argmin()].item(), 5)
        return losses.min(), Efficiencies._make([*shares, layer_s])

    return min(map(best_with, itertools.product(_SHARES.tolist(), repeat=3)))[1]


def errors(measurements: Iterable[Measurement], efficiencies: Efficiencies) -> list[float]:
    """Return estimated / measured - 1 for each."""
    return [m.roofline(efficiencies).step_s(m.work) / m.seconds - 1 for m in measurements]
