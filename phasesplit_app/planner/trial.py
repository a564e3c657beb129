"""A trial: one simulated load test of one layout of workers, at one rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median_low
from typing import NamedTuple, cast

import numpy as np

from phasesplit.core.shared_values import SharedPrompt
from phasesplit.core.step_io import MAX_SEQUENCES
from phasesplit_app.loadtest.metrics import Percentiles, latencies_s, percentiles
from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.slo import SPLITWISE_SLOWDOWNS, IdleLatency, SloCheck, SloSpec
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, Schedule
from phasesplit_app.loadtest.workloads.prompts import DEFAULT_VOCAB_SIZE, PromptGenerator
from phasesplit_app.loadtest.workloads.workload import Workload
from phasesplit_app.planner.certain_miss import CertainMiss
from phasesplit_app.planner.hardware import Hardware
from phasesplit_app.planner.overheads import router_delay_s
from phasesplit_app.planner.trial_size import TrialSize, shortened
from phasesplit_app.simulation.cluster import Arrival, Machine, SimulatedCluster, Timeline
from router.scheduling.cluster_state import Slo
from router.scheduling.fair_queue import MAX_QUEUED
from router.scheduling.policies import PolicyName
from router.scheduling.worker_state import Role

_IDLE_POINTS = 64
_MAX_QUEUE_GROWTH = 0.05
"""The most that mean TTFT may grow, in seconds per second of the trial."""


class Layout(NamedTuple):
    """How many workers have each role."""

    prefill: int = 0
    decode: int = 0
    mixed: int = 0
    mixed_pool: int = 0
    """Whose hardware the mixed workers use: 0 for the prefill pool's, 1 for the decode pool's."""
    chunked: bool = True
    instant_link: bool = False
    """Simulate KV transfer as free, to find out whether the link is the bottleneck."""
    mixed_variant: int | None = None
    """If the mixed workers have another degree than that pool: an index of `unsplit_hardware`."""

    @property
    def name(self) -> str:
        if self.mixed:
            return f"{self.mixed} unsplit, {'chunked' if self.chunked else 'unchunked'} prefill"
        suffix = ", instant link" if self.instant_link else ""
        return f"{self.prefill} prefill + {self.decode} decode{suffix}"


@dataclass(frozen=True)
class Trial:
    rate: float
    checks: list[SloCheck]
    latencies_s: dict[str, Percentiles]
    """By the keys of `LATENCY_NAMES`."""
    requests: int
    """How many were simulated. A trial stops early if it can only miss the SLO."""
    machine_share: float
    """The part of the layout's machines, and of `rate`, that was simulated."""
    steps: int
    max_decode_batch: int
    mean_prefill_workers: float
    mean_link_wait_s: float
    no_room_share: float
    """Of the time that requests were queued, the share for which no worker had room for them."""
    prefill_interference: float
    """The share of the streams' time that went to prefill chunks in their steps."""

    @property
    def median_e2e_s(self) -> float:
        return self.latencies_s["e2e_s"].p50 or 0

    @property
    def met(self) -> bool:
        return all(check.met for check in self.checks)

    @property
    def limiting_check(self) -> SloCheck:
        return max(self.checks, key=lambda check: check.ratio)


@dataclass(frozen=True)
class Scenario:
    """Everything that stays the same across a plan's trials."""

    workload: Workload
    schedule: Schedule
    slo: SloSpec
    policy: PolicyName
    hardware: tuple[Hardware, Hardware]
    """(prefill machines, decode machines)."""
    unsplit_hardware: tuple[Hardware, ...] = ()
    """Further machine types, on which only unsplit serving runs."""
    size: TrialSize = TrialSize()  # noqa: RUF009

    @property
    def shares_prefixes(self) -> bool:
        return any(item.prefix_blocks for item in self.workload.items)

    @property
    def router_slo(self) -> Slo:
        """The router's --ttft and --token-gap. Slowdowns become seconds at the median prompt."""
        ttft_s, itl_s = self.slo.ttft_s, self.slo.token_gap_s
        if idle := self.slo.idle:
            tokens = median_low(item.prompt_tokens for item in self.workload.items)
            typical = min(idle, key=lambda point: abs(point.prompt_tokens - tokens))
            ttft_s = ttft_s or float(f"{typical.ttft_s * SPLITWISE_SLOWDOWNS['ttft_s'][1]:.3g}")
            itl_s = itl_s or float(f"{typical.tpot_s * SPLITWISE_SLOWDOWNS['tpot_s'][1]:.3g}")
        return Slo(ttft_s or 0, itl_s or 0)

    def mixed_hardware(self, layout: Layout) -> Hardware:
        if layout.mixed_variant is None:
            return self.hardware[layout.mixed_pool]
        return self.unsplit_hardware[layout.mixed_variant]

    def pools(self, layout: Layout) -> list[tuple[Role, int, Hardware]]:
        """Return (role, number of workers, hardware) for each pool that is not empty."""
        by_role = (*self.hardware, self.mixed_hardware(layout))
        return [pool for pool in zip(Role, layout[:3], by_role, strict=True) if pool[1]]

    def price_per_hour(self, layout: Layout) -> float:
        return sum(count * machine.price_per_hour for _, count, machine in self.pools(layout))

    def policy_for(self, layout: Layout) -> PolicyName:
        """Give unsplit serving its best case: only the adaptive policy sizes chunks to the ITL."""
        if layout.mixed:
            return PolicyName.ADAPTIVE if layout.chunked else PolicyName.STATIC
        return self.policy

    def step_tokens(self, layout: Layout, machine: Hardware) -> int:
        """Return the token budget. Unchunked, it fits the longest prompt plus a full batch."""
        if layout.chunked:
            return machine.step_tokens
        longest_tokens = max(item.prompt_tokens for item in self.workload.items)
        return max(machine.step_tokens, longest_tokens + MAX_SEQUENCES)

    def _load_at(self, rate: float) -> tuple[Workload, list[float]]:
        """Return a trial's requests and their arrival times."""
        times_s = self.schedule.times_s(rate)
        count = self.size.requests(rate, len(times_s))
        if count == len(times_s) or not times_s[count - 1]:
            return self.workload, times_s
        keeps_order = self.shares_prefixes or self.schedule.name == Arrivals.REPLAY
        stretch = (count - 1) / rate / times_s[count - 1]
        return shortened(self.workload, count, keeps_order), [t * stretch for t in times_s[:count]]

    def run(self, layout: Layout, rate: float) -> Trial:
        pools, machines = self.pools(layout), dict[str, Machine]()
        counts = self.size.part_of([count for _, count, _ in pools])
        share = sum(counts) / sum(layout[:3])
        for (role, _, hardware), count in zip(pools, counts, strict=True):
            machine = hardware.machine(self.step_tokens(layout, hardware), layout.instant_link)
            machines |= {f"{role}-{index}": machine for index in range(count)}
        (workload, times_s), policy = self._load_at(rate * share), self.policy_for(layout)
        # Blocks are hashed only if prompts share prefixes, since that doubles a trial's time.
        caches = self.shares_prefixes
        options = {"prefix_cache": caches, "unique_prompts": not caches, "fast_decodes": True}
        cluster = SimulatedCluster(machines, policy, self.router_slo, workload.seed, **options)
        prompts = PromptGenerator(workload, DEFAULT_VOCAB_SIZE)
        miss = CertainMiss(self.slo, workload)
        refused: list[RequestRecord] = []

        def arrivals() -> Iterator[Arrival]:
            for index, item in enumerate(workload.items):
                if len(cluster.dispatcher.queue) >= MAX_QUEUED:
                    refused.append(RequestRecord(0, 0, 0, failure="overloaded"))
                if refused or miss.is_certain(cluster.timelines, cluster.clock.now_s):
                    return
                ids = prompts.token_ids(index, item) if caches else _zeros(item.prompt_tokens)
                yield times_s[index], ids, item.output_tokens, b""

        records = list(map(_record, cluster.run(arrivals())))
        run = Run(rate, None, records + refused)
        return Trial(
            rate,
            [*self.slo.checks(run), _queue_growth(records)],
            {name: percentiles(samples) for name, samples in latencies_s(run).items()},
            len(records),
            share,
            cluster.steps,
            cluster.max_decode_batch,
            fmean(cluster.role_history) / share,
            cluster.link_wait_s / len(records),
            cluster.ticks_without_room / max(1, cluster.queued_ticks),
            cluster.decode_time_beside_prefill_s / (cluster.decode_time_s or 1),
        )


def _zeros(tokens: int) -> list[int]:
    """A prompt in the form that workers use, which saves converting each token."""
    return cast(list[int], SharedPrompt(bytes(4 * tokens)))


def _queue_growth(records: list[RequestRecord]) -> SloCheck:
    """Check that TTFT does not keep growing, from the first third of the trial to the last.

    Without this, an overloaded cluster would meet a loose SLO in a short trial.
    """
    third = math.ceil(len(records) / 3)
    (early_s, early_wait_s), (late_s, late_wait_s) = (
        # Use means: a policy can keep the median low by delaying the longest prompts.
        (fmean(each.planned_s for each in part), fmean(each.ttft_s for each in part))
        for part in (records[:third], records[-third:])
    )
    growth = (late_wait_s - early_wait_s) / (late_s - early_s) if late_s > early_s else 0
    return SloCheck("Growth of the queue", growth, _MAX_QUEUE_GROWTH, "s/s")


def _record(timeline: Timeline) -> RequestRecord:
    times_s, request = timeline.token_times_s, timeline.request
    sizes = (len(request.prompt_ids), request.sampling.max_tokens)
    sent_s = timeline.arrived_s - router_delay_s(sizes[0])
    record = RequestRecord(*sizes, sent_s, first_token_s=times_s[0])
    record.gaps_s, record.ended_s = np.diff(times_s).tolist(), times_s[-1]
    record.prompt_tokens, record.output_tokens = sizes
    record.failure = "unavailable" if request.error else None
    return record


def with_splitwise_slo(slo: SloSpec, workload: Workload, reference: Hardware) -> SloSpec:
    """Add Splitwise's slowdown limits, with baselines from an idle `reference` machine.

    That machine prefills each prompt in the largest chunks that were profiled, behind a router.
    """
    longest_tokens = max(item.prompt_tokens + item.output_tokens for item in workload.items)
    lengths = np.unique(np.geomspace(1, longest_tokens, _IDLE_POINTS).round()).astype(int).tolist()
    model, chunk = reference.step_times, reference.step_times.max_prefill_tokens
    points = (
        IdleLatency(n, router_delay_s(n) + model.prefill_s(n, chunk), model.decode_s(1, n))
        for n in lengths
    )
    return replace(slo, idle=tuple(points))
