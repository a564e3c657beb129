"""Predicts the time of any step by interpolating between profiled steps."""

import bisect
import itertools
import math
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median, median_low
from typing import NamedTuple

from phasesplit.core.step_cost import StepCostModel, StepWork

_TYPICAL_BATCH = 32
_MIN_TIME_S = 1e-9
_SAME_TIME_RATIO = 1.2
"""Measured times within this factor of each other count as the same."""
_OUTLIER_RATIO = 2.5
"""A repeat that takes this many times the median is a stall, and is left out."""


class Sample(NamedTuple):
    """One measured step that is all prefill or all decode."""

    tokens: int
    """Tokens computed in the step. In decode, that is the batch size."""
    pairs: float
    """Attention (query, key) pairs: the sum, over those tokens, of their context lengths."""
    seconds: float


class _Curve:
    """Step time as piecewise_linear(tokens) + pair_s * attention pairs."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        repeats: dict[int, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        for tokens, pairs, seconds in samples:
            repeats[tokens][pairs].append(seconds)
        self.tokens = sorted(repeats)
        centres, covariance, variance = [], 0.0, 0.0
        self.log_variances: list[float] = []
        """The variance of log(time) among the repeats of each step."""
        # Fit pair_s by least squares, comparing only steps with the same number of tokens.
        for tokens in self.tokens:
            points = {pairs: self._mean_s(times_s) for pairs, times_s in repeats[tokens].items()}
            centres.append((mean_pairs := fmean(points), mean_s := fmean(points.values())))
            for pairs, seconds in points.items():
                covariance += (pairs - mean_pairs) * (seconds - mean_s)
                variance += (pairs - mean_pairs) ** 2
        # Guard against noisy samples: attention may take at most 90% of any step.
        most_s = min((0.9 * seconds / pairs for pairs, seconds in centres if pairs), default=0)
        self.pair_s = min(max(covariance / (variance or 1), 0), most_s)
        self.times_s = [seconds - pairs * self.pair_s for pairs, seconds in centres]

    def _mean_s(self, times_s: list[float]) -> float:
        """Throughput follows the mean. A median would hide the slow steps."""
        limit_s = median_low(times_s) * _OUTLIER_RATIO
        if len(kept := [each for each in times_s if each <= limit_s]) > 1:
            self.log_variances.append(statistics.variance(map(math.log, kept)))
        return fmean(kept)

    def __call__(self, tokens: int, pairs: float) -> float:
        knots, times_s = self.tokens, self.times_s
        high = min(bisect.bisect(knots, tokens), len(knots) - 1)
        if high == 0:
            return times_s[0] + pairs * self.pair_s
        slope_s = (times_s[high] - times_s[high - 1]) / (knots[high] - knots[high - 1])
        if tokens > knots[high]:
            slope_s = max(slope_s, 0)
        return times_s[high] + slope_s * (tokens - knots[high]) + pairs * self.pair_s


class StepTimes(ABC):
    """The time of any step on one type of machine."""

    max_prefill_tokens: int
    max_decode_batch: int
    """The largest steps for which the times are not extrapolated."""
    spread = 0.0
    """The standard deviation of log(time) between repeats of one step."""

    @abstractmethod
    def step_s(self, work: StepWork) -> float: ...

    @abstractmethod
    def cost_model(self, step_tokens: int) -> StepCostModel:
        """Approximate these times with the linear model that schedulers use."""

    def prefill_s(self, tokens: int, step_tokens: int) -> float:
        """Return the time to prefill a prompt on an idle worker, in chunks of `step_tokens`."""
        chunks = itertools.pairwise([*range(0, tokens, step_tokens), tokens])
        steps = (StepWork(1, end - start, (end**2 - start**2) / 2, 0, 0) for start, end in chunks)
        return sum(map(self.step_s, steps))

    def decode_s(self, decodes: int, context_tokens: float) -> float:
        return self.step_s(StepWork(1, 0, 0, decodes, round(decodes * context_tokens)))


class StepTimeModel(StepTimes):
    """One curve for prefill steps and one for decode steps, combined for mixed batches."""

    def __init__(
        self, prefills: Iterable[Sample], decodes: Iterable[Sample], overlaps_launch: bool = False
    ) -> None:
        """With `overlaps_launch`, the device computes while the host launches, as a GPU does."""
        self._decodes = _Curve(decodes)
        self._base_step_s = self._decodes(1, 0)
        self._launch_floor_s = 0.0
        if overlaps_launch:
            prefills = self._separate_launch_floor(list(prefills))
        self._prefills = _Curve([Sample(1, 0, self._base_step_s), *prefills])
        self.max_prefill_tokens = self._prefills.tokens[-1]
        self.max_decode_batch = self._decodes.tokens[-1]
        variances = self._prefills.log_variances + self._decodes.log_variances
        self.spread = math.sqrt(fmean(variances or [0]))

    def _separate_launch_floor(self, prefills: list[Sample]) -> list[Sample]:
        """Find the launch floor, if any. Return the samples that measured the device instead."""
        fewest, most = min(prefills).tokens, max(prefills).tokens
        floor_s = median(each.seconds for each in prefills if each.tokens == fewest)
        if floor_s <= self._base_step_s * _SAME_TIME_RATIO:
            return prefills
        self._launch_floor_s = floor_s
        # The largest step is kept in any case, as an upper bound on the device's time.
        return [s for s in prefills if s.seconds > floor_s * _SAME_TIME_RATIO or s.tokens == most]

    def step_s(self, work: StepWork) -> float:
        return max(self._launch_floor_s if work.prefill_tokens else 0, self._device_s(work))

    def _device_s(self, work: StepWork) -> float:
        decodes, prefills, tokens = self._decodes, self._prefills, work.prefill_tokens
        if not work.num_decodes:
            return prefills(tokens, work.prefill_pairs)
        decode_s = decodes(work.num_decodes, work.decode_context_tokens)
        if not tokens:
            return decode_s
        # A mixed batch takes the longer of two estimates: the two parts added up, with the weights
        # read only once; or one prefill with an extra row for each decode, plus their attention.
        apart_s = prefills(tokens + 1, work.prefill_pairs) + decode_s - self._base_step_s
        as_rows_s = prefills(tokens + work.num_decodes, work.prefill_pairs)
        return max(apart_s, as_rows_s + work.decode_context_tokens * decodes.pair_s)

    def cost_model(self, step_tokens: int) -> StepCostModel:
        step_s, tokens = self._base_step_s, min(step_tokens, self.max_prefill_tokens)
        token_s = max(self._prefills(tokens, 0) - step_s, step_s / 100) / tokens
        batch_s = max(self._decodes(_TYPICAL_BATCH, 0) - step_s, _MIN_TIME_S)
        decode_costs_s = batch_s / (_TYPICAL_BATCH - 1), self._decodes.pair_s
        model = StepCostModel(step_s, token_s, self._prefills.pair_s, *decode_costs_s)
        return model._replace(launch_floor_s=self._launch_floor_s)
