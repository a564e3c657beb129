"""One simulated load test: a layout of machines, at one rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np

from phasesplit.engine.scheduling.scheduler import MAX_SEQUENCES
from phasesplit_app.loadtest.records import Record, Run
from phasesplit_app.loadtest.slo import SPLITWISE_SLOWDOWNS, Check, IdlePoint, Objective
from phasesplit_app.loadtest.workloads.arrivals import Pattern
from phasesplit_app.loadtest.workloads.prompts import USUAL_VOCAB_SIZE, Prompts
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.simulation.cluster import Arrival, Machine, Reply, TimedCluster
from router.scheduling import cluster_state
from router.scheduling.fair_queue import MAX_QUEUED
from router.scheduling.policies import PolicyName

_IDLE_POINTS = 64
_MOST_QUEUE_GROWTH = 0.05


class Layout(NamedTuple):
    prefill: int = 0
    decode: int = 0
    mixed: int = 0
    mixed_kind: int = 0
    """Which of the two pools' hardware the mixed workers have."""
    chunked: bool = True
    free_link: bool = False

    @property
    def name(self) -> str:
        if self.mixed:
            return f"{self.mixed} unsplit, {'chunked' if self.chunked else 'whole'} prompts"
        return f"{self.prefill} prefill + {self.decode} decode" + ", instant link" * self.free_link


@dataclass(frozen=True)
class Trial:
    rate: float
    checks: list[Check]
    reply_s: float
    """The median, from end to end."""
    steps: int
    most_streams: int
    mean_prefill_workers: float
    mean_link_wait_s: float

    @property
    def met(self) -> bool:
        return all(check.met for check in self.checks)

    @property
    def tightest(self) -> Check:
        return max(self.checks, key=_strain)

    @property
    def strain(self) -> float:
        """The largest share of a limit that was used."""
        return _strain(self.tightest)


def _strain(check: Check) -> float:
    if check.measured is None or not check.limit:
        return 0 if check.met else math.inf
    return check.measured / check.limit


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    pattern: Pattern
    objective: Objective
    policy: PolicyName
    hardware: tuple[Hardware, Hardware]
    """For prefill, and for decode."""

    @property
    def aims(self) -> cluster_state.Slo:
        """The adaptive policy's flags. Slowdowns are turned into seconds at the median prompt."""
        ttft_s, gap_s = self.objective.ttft_s, self.objective.token_gap_s
        if idle := self.objective.idle:
            tokens = median_low(item.prompt_tokens for item in self.workload.items)
            usual = min(idle, key=lambda point: abs(point.prompt_tokens - tokens))
            ttft_s = ttft_s or float(f"{usual.ttft_s * SPLITWISE_SLOWDOWNS['ttft_s'][1]:.3g}")
            gap_s = gap_s or float(f"{usual.tpot_s * SPLITWISE_SLOWDOWNS['tpot_s'][1]:.3g}")
        return cluster_state.Slo(ttft_s or 0, gap_s or 0)

    def pools(self, layout: Layout) -> list[tuple[cluster_state.Role, int, Hardware]]:
        kinds = (*self.hardware, self.hardware[layout.mixed_kind])
        return [pool for pool in zip(cluster_state.Role, layout[:3], kinds, strict=True) if pool[1]]

    def price_per_hour(self, layout: Layout) -> float:
        return sum(count * kind.price_per_hour for _, count, kind in self.pools(layout))

    def policy_for(self, layout: Layout) -> PolicyName:
        """Only the adaptive policy cuts chunks to the gap, so it is the best case for unsplit."""
        if layout.mixed:
            return PolicyName.ADAPTIVE if layout.chunked else PolicyName.STATIC
        return self.policy

    def step_tokens(self, layout: Layout, kind: Hardware) -> int:
        """Without chunks, a step has room for the longest prompt beside every stream."""
        if layout.chunked:
            return kind.step_tokens
        longest_tokens = max(item.prompt_tokens for item in self.workload.items)
        return max(kind.step_tokens, longest_tokens + MAX_SEQUENCES)

    def run(self, layout: Layout, rate: float) -> Trial:
        machines: dict[str, Machine] = {}
        for role, count, kind in self.pools(layout):
            machine = kind.machine(self.step_tokens(layout, kind), layout.free_link)
            machines |= {f"{role}-{index}": machine for index in range(count)}
        workload = self.workload
        # Hashing prompts that share nothing would double the time.
        shares = any(item.prefix_blocks for item in workload.items)
        cluster = TimedCluster(machines, self.policy_for(layout), self.aims, workload.seed, shares)
        prompts, times_s = Prompts(workload, USUAL_VOCAB_SIZE), self.pattern.times_s(rate)

        def arrivals() -> Iterator[Arrival]:
            for index, item in enumerate(workload.items):
                if len(cluster.dispatcher.queue) >= MAX_QUEUED:
                    return  # It would be refused, which is a miss.
                prompt_ids = prompts.token_ids(index, item) if shares else [0] * item.prompt_tokens
                yield times_s[index], prompt_ids, item.output_tokens, b""

        records = list(map(_record, cluster.run(arrivals())))
        refused = [Record(0, 0, 0, failure="overloaded")] * (len(times_s) - len(records))
        return Trial(
            rate,
            [*self.objective.checks(Run(rate, None, records + refused)), _keeping_up(records)],
            median_low(record.e2e_s for record in records),
            cluster.steps,
            cluster.most_streams,
            sum(cluster.role_history) / len(cluster.role_history),
            cluster.link_wait_s / len(records),
        )


def _keeping_up(records: list[Record]) -> Check:
    """A loose objective is met by an overloaded cluster too, as long as the test is short."""
    third = math.ceil(len(records) / 3)
    (early_s, early_wait_s), (late_s, late_wait_s) = (
        # Means, as a policy may keep the median short by putting off the longest prompts.
        (fmean(each.planned_s for each in part), fmean(each.ttft_s for each in part))
        for part in (records[:third], records[-third:])
    )
    growth = (late_wait_s - early_wait_s) / (late_s - early_s) if late_s > early_s else 0
    return Check("Growth of the queue", growth, _MOST_QUEUE_GROWTH, "s/s")


def _record(reply: Reply) -> Record:
    times_s, request = reply.token_times_s, reply.request
    sizes = (len(request.prompt_ids), request.sampling.max_tokens)
    record = Record(
        *sizes, reply.arrived_s, None, times_s[0], np.diff(times_s).tolist(), times_s[-1]
    )
    record.prompt_tokens, record.output_tokens = sizes
    record.failure = "unavailable" if request.error else None
    return record


def over_idle(objective: Objective, workload: Workload, reference: Hardware) -> Objective:
    """Add Splitwise's slowdowns. An idle machine takes a prompt in the largest profiled steps."""
    longest_tokens = max(item.prompt_tokens + item.output_tokens for item in workload.items)
    lengths = np.unique(np.geomspace(1, longest_tokens, _IDLE_POINTS).round()).astype(int).tolist()
    timings = reference.timings
    points = (
        IdlePoint(n, timings.prompt_s(n, timings.most_prompt_tokens), timings.streams_s(1, n))
        for n in lengths
    )
    return replace(objective, idle=tuple(points))
