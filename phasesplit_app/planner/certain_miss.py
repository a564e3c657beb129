"""Finds out during a trial that it can no longer meet the SLO, so that the rest can be skipped."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from phasesplit_app.loadtest.slo import SPLITWISE_SLOWDOWNS, SloSpec
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.planner.overheads import router_delay_s
from phasesplit_app.simulation.cluster import Timeline

_LOOKS, _MIN_REQUESTS_PER_LOOK = 50, 20
_SHARES_ABOVE = (0.5, 0.1, 0.01)
"""The share of samples that may exceed a limit on p50, p90 and p99."""


class CertainMiss:
    """Counts the samples that are already over each limit. It never stops a trial that would pass.

    A percentile is missed once more samples are over its limit than the whole workload may have.
    """

    def __init__(self, slo: SloSpec, workload: Workload) -> None:
        prompts = np.array([item.prompt_tokens for item in workload.items])
        later_tokens = np.array([item.output_tokens - 1 for item in workload.items])
        self._lower_bounds_s = {name: np.zeros(len(prompts)) for name in SPLITWISE_SLOWDOWNS}
        self._limits: list[tuple[str, float | NDArray[np.float64], float]] = []
        """A latency's name, each request's limit, and the share of requests that may exceed it."""
        if slo.ttft_s:
            self._limits.append(("ttft_s", slo.ttft_s, _SHARES_ABOVE[1]))
        if slo.idle:
            lengths = [point.prompt_tokens for point in slo.idle]
            ttft_s = np.interp(prompts, lengths, [point.ttft_s for point in slo.idle])
            tpot_s = np.interp(prompts + later_tokens / 2, lengths, [p.tpot_s for p in slo.idle])
            idle_s = {"ttft_s": ttft_s, "tpot_s": tpot_s, "e2e_s": ttft_s + later_tokens * tpot_s}
            for name, slowdowns in SPLITWISE_SLOWDOWNS.items():
                for slowdown, share in zip(slowdowns, _SHARES_ABOVE, strict=True):
                    self._limits.append((name, idle_s[name] * slowdown, share))
        self._itl_s = slo.token_gap_s
        self._long_gaps_left = later_tokens.sum() * _SHARES_ABOVE[2] + 1
        self._requests_per_look = max(len(prompts) // _LOOKS, _MIN_REQUESTS_PER_LOOK)
        self._open: list[int] = []
        self._seen = 0

    def is_certain(self, timelines: Sequence[Timeline], now_s: float) -> bool:
        """`timelines` has the requests so far, in the workload's order."""
        if len(timelines) < self._seen + self._requests_per_look:
            return False
        indexes, self._seen = [*self._open, *range(self._seen, len(timelines))], len(timelines)
        self._open = [
            index for index in indexes if not self._update(index, timelines[index], now_s)
        ]
        return self._long_gaps_left < 0 or any(
            np.count_nonzero((bounds_s := self._lower_bounds_s[name]) > limit_s)
            > len(bounds_s) * share + 1  # A percentile lies between two samples.
            for name, limit_s, share in self._limits
        )

    def _update(self, index: int, timeline: Timeline, now_s: float) -> bool:
        """Return whether the request has finished."""
        bounds_s, times_s, request = self._lower_bounds_s, timeline.token_times_s, timeline.request
        sent_s = timeline.arrived_s - router_delay_s(len(request.prompt_ids))
        bounds_s["ttft_s"][index] = (times_s[0] if times_s else now_s) - sent_s
        if not request.finish_reason:
            bounds_s["e2e_s"][index] = now_s - sent_s
            return False
        bounds_s["e2e_s"][index] = times_s[-1] - sent_s
        bounds_s["tpot_s"][index] = (times_s[-1] - times_s[0]) / max(1, len(times_s) - 1)
        if self._itl_s:
            self._long_gaps_left -= np.count_nonzero(np.diff(times_s) > self._itl_s)
        return True
