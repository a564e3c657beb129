"""`make bench-autoscaling`: a simulated day with autoscaling, against a cluster sized for its peak.

A real day has millions of requests, which take hours to simulate. So by default the day is
compressed to `--hours`, and the workers are `--slowdown` times as slow, with an SLO to match. A
worker's start and the autoscaler's windows are not compressed, so the load changes faster than it
really would, relative to them.
"""

import argparse
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks.support.tables import table
from phasesplit_app.loadtest.workloads.presets import Preset, preset_workload
from phasesplit_app.simulation.autoscaling import AutoscaledCluster, StartUp
from phasesplit_app.simulation.cluster import Arrival, Machine, SimulatedCluster, Timeline
from phasesplit_app.simulation.machines import COST_MODEL, LLAMA_70B
from router.scheduling.autoscaling.decision import PHASES, Limits
from router.scheduling.cluster_state import Slo
from router.scheduling.policies import PolicyName
from router.scheduling.worker_state import Role

_SLO = Slo(ttft_s=2, itl_s=0.1)
_ATTAINMENT = 0.95
_PEAK_RATE = 40.0
"""Requests a second, before the slowdown."""
_REPLY_DIVISOR = 5
"""Replies are this many times shorter, and each of their tokens costs that much more."""
_SIZING_REQUESTS = 4000
_MAX_POOL = 16

# Each shape is the load at some hours of the day, from 1 to 5, with straight lines in between.
SHAPES = {
    "office": {0: 1, 6: 1, 10: 5, 13: 4.5, 15: 5, 19: 2, 22: 1, 24: 1},
    "evening": {0: 1.5, 2: 1, 7: 1, 9: 2.5, 12: 3, 16: 2.5, 19: 5, 21: 5, 24: 1.5},
    "sine": {hour: 3 - 2 * math.cos(hour * math.pi / 12) for hour in range(25)},
}


def _machine(slowdown: float) -> Machine:
    model = COST_MODEL._replace(
        decode_sequence_s=COST_MODEL.decode_sequence_s * _REPLY_DIVISOR,
        decode_context_token_s=COST_MODEL.decode_context_token_s * _REPLY_DIVISOR,
    ).scaled(slowdown)
    link_token_s = LLAMA_70B.link_token_s * slowdown
    return LLAMA_70B._replace(step_s=model.predicted_s, cost_model=model, link_token_s=link_token_s)


def _arrivals(
    peak_rate: float, share_of_peak: Callable[[float], float], duration_s: float, seed: int
) -> Iterator[Arrival]:
    """Poisson arrivals whose rate varies, made by thinning those at the peak rate."""
    rng, time_s = random.Random(seed), 0.0
    items = preset_workload(Preset.CONVERSATION, 5000, seed).scaled(1, 1 / _REPLY_DIVISOR).items
    prompts = {item.prompt_tokens: [0] * item.prompt_tokens for item in items}
    while (time_s := time_s + rng.expovariate(peak_rate)) < duration_s:
        if rng.random() < share_of_peak(time_s):
            item = rng.choice(items)
            yield time_s, prompts[item.prompt_tokens], item.output_tokens, b""


def _attainment(timelines: Sequence[Timeline], slo: Slo) -> float:
    """The share of requests whose TTFT and whose mean ITL are both within the SLO."""

    def is_met(each: Timeline) -> bool:
        if each.request.error:
            return False
        first_s, last_s = each.token_times_s[0], each.token_times_s[-1]
        allowed_s = slo.itl_s * (len(each.token_times_s) - 1)
        return each.ttft_s <= slo.ttft_s and last_s - first_s <= allowed_s

    return sum(map(is_met, timelines)) / len(timelines)


def _size_for_peak(machine: Machine, slo: Slo, peak_rate: float, seed: int) -> int:
    """The fewest workers that hold the SLO under a steady peak load."""

    def holds(workers: int) -> bool:
        roles = itertools.islice(itertools.cycle(PHASES), workers)
        machines = {f"{role}-{index}": machine for index, role in enumerate(roles)}
        cluster = SimulatedCluster(machines, PolicyName.ADAPTIVE, slo, seed, prefix_cache=False)
        arrivals = _arrivals(peak_rate, lambda _: 1, _SIZING_REQUESTS / peak_rate, seed)
        attainment = _attainment(cluster.run(arrivals), slo)
        print(f"At a steady peak, {workers} workers meet the SLO for {attainment:.1%}", flush=True)
        return attainment >= _ATTAINMENT

    workers = 10
    if holds(workers):
        while holds(workers - 1):
            workers -= 1
        return workers
    return next(filter(holds, itertools.count(workers + 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hours", type=float, default=4, help="the length of the simulated day")
    parser.add_argument("--slowdown", type=float, default=6)
    parser.add_argument("--peak-workers", type=int, help="skip the search for this number")
    parser.add_argument("--verbose", action="store_true", help="print each decision")
    options = parser.parse_args()
    if options.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("router.scheduling.autoscaling").setLevel(logging.INFO)

    machine, peak_rate = _machine(options.slowdown), _PEAK_RATE / options.slowdown
    slo, day_s = Slo(*(each * options.slowdown for each in _SLO)), options.hours * 3600
    peak_workers = options.peak_workers or _size_for_peak(machine, slo, peak_rate, options.seed)
    limits = Limits({Role.PREFILL: 1, Role.DECODE: 1}, dict.fromkeys(PHASES, _MAX_POOL))

    def share_of_peak(shape: dict[int, float], time_s: float) -> float:
        return float(np.interp(time_s / day_s * 24, list(shape), list(shape.values()))) / 5

    rows: list[Sequence[object]] = [
        ("Day", "Requests", "Mean load", "Met the SLO", "Machine-hours", "Workers", "Decisions")
    ]
    for name in options.shape or SHAPES:
        share = partial(share_of_peak, SHAPES[name])
        cluster = AutoscaledCluster(
            machine, limits, PolicyName.ADAPTIVE, slo, StartUp(), seed=options.seed
        )
        timelines = cluster.run(_arrivals(peak_rate, share, day_s, options.seed), day_s)
        totals = [sum(sizes.values()) for _, sizes in cluster.size_history]
        shares = (
            np.mean([share(time_s) for time_s in np.linspace(0, day_s, 1000)]),
            _attainment(timelines, slo),
            cluster.machine_s / (peak_workers * day_s),
        )
        sizes = f"{min(totals)} to {max(totals)}"
        rows.append((name, len(timelines), *(f"{x:.1%}" for x in shares), sizes, len(totals) - 1))
    print(f"Simulated. Load and machine-hours are shares of the peak's {peak_workers} workers.")
    print(table(rows))


if __name__ == "__main__":
    main()
