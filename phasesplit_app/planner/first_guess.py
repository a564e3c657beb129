"""Arithmetic on the workload's averages, which tells the search where to start."""

import bisect
import math
from statistics import fmean, median
from typing import NamedTuple

from phasesplit_app.loadtest.slo import SPLITWISE_SLOWDOWNS
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.trial import Scenario
from phasesplit_app.planner.trial_size import TrialSize

_PREFILL_UTILIZATION, _UTILIZATION_FOR_SLOWDOWNS = 0.8, 0.6
"""Limits on slowdowns leave short prompts little time to queue."""
_ITL_TAIL_RATIO = 1.2
"""The p99 of a step's time, over its mean."""
_SAMPLE_SIZE = 1000


class Work(NamedTuple):
    """What a request needs of one type of machine, at the most load that the SLO should allow."""

    prefill_s: float
    decode_s: float
    """Machine time for the mean request, including the idle time that keeps queues short."""
    median_e2e_s: float


def work_on(scenario: Scenario, hardware: Hardware) -> Work:
    times, slo, items = hardware.step_times, scenario.slo, scenario.workload.items
    items = items[:: 1 + len(items) // _SAMPLE_SIZE]
    prefills_s = [times.prefill_s(each.prompt_tokens, hardware.step_tokens) for each in items]
    outputs = [each.output_tokens for each in items]
    # The mean context of a decode step, in which long replies count for more.
    context = fmean([each.prompt_tokens + each.output_tokens / 2 for each in items], outputs)
    limit_s = (slo.token_gap_s or math.inf) / _ITL_TAIL_RATIO
    if slo.idle:
        idle = min(slo.idle, key=lambda point: abs(point.prompt_tokens - context))
        limit_s = min(limit_s, idle.tpot_s * SPLITWISE_SLOWDOWNS["tpot_s"][0])
    batches = range(1, min(hardware.max_sequences, int(hardware.kv_tokens / context)) + 1)
    batch = max(1, bisect.bisect(batches, limit_s, key=lambda size: times.decode_s(size, context)))
    step_s = times.decode_s(batch, context)
    return Work(
        fmean(prefills_s) / (_UTILIZATION_FOR_SLOWDOWNS if slo.idle else _PREFILL_UTILIZATION),
        fmean(outputs) * step_s / batch,
        median(first_s + n * step_s for first_s, n in zip(prefills_s, outputs, strict=True)),
    )


def trial_size(scenario: Scenario, rate: float) -> TrialSize:
    """The size that trials at about this rate need, to reach a steady state."""
    prefill, decode = (work_on(scenario, each) for each in scenario.hardware)
    # A part of a cluster has only a part of its prefix cache, so it would have fewer hits.
    machines = 1 if scenario.shares_prefixes else rate * (prefill.prefill_s + decode.decode_s)
    return TrialSize.choose(rate, decode.median_e2e_s, machines)
