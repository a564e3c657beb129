"""A simulated cluster whose pools the real autoscaler resizes, with workers that start slowly."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from phasesplit.core.step_cost import StepWork
from phasesplit_app.simulation.cluster import Arrival, Machine, SimulatedCluster, Timeline
from router.scheduling.autoscaling.autoscaler import WINDOW_S, Autoscaler
from router.scheduling.autoscaling.decision import Limits, Sizes
from router.scheduling.cluster_state import Slo
from router.scheduling.policies import PolicyName
from router.scheduling.worker_state import Role, WorkerState
from router.workers.registry import DRAIN_GRACE_S

_TICK_S = 1.0


class StartUp(NamedTuple):
    """How a new worker comes up."""

    duration_s: float = 180.0
    """From the decision to its first request. Infinite for a worker that cannot start."""
    slow_for_s: float = 30.0
    slowdown: float = 2.0
    """Its steps take this many times as long, for `slow_for_s`."""


@dataclass(eq=False)
class _Node:
    """A machine that a pool may rent."""

    name: str
    pool: Role
    machine: Machine
    ready_s: float | None = None
    """When its worker is or will be up. None while it is not rented."""
    leaving_since_s: float | None = None
    idle_ticks: int = 0


class AutoscaledCluster:
    """Every machine that the pools may rent is simulated, but only rented ones join the router."""

    def __init__(
        self,
        machine: Machine,
        limits: Limits,
        policy: PolicyName,
        slo: Slo,
        start_up: StartUp,
        window_s: float = WINDOW_S,
        seed: int = 0,
    ) -> None:
        """The pools start at their minimum sizes."""
        self.sizes: Sizes = {role: limits.min_sizes.get(role, 0) for role in Role}
        self.size_history: list[tuple[float, Sizes]] = [(0.0, self.sizes)]
        """The time and the result of each decision."""
        self.machine_s = 0.0
        """The time for which machines were rented, including their starts and drains."""
        self._limits, self._start_up = limits, start_up
        # Twice the maximum, since a pool may grow while its surplus workers are still draining.
        counts = {role: 2 * limits.max_sizes.get(role, self.sizes[role]) for role in Role}
        self._nodes = [_Node(f"{r}-{i}", r, machine) for r in Role for i in range(counts[r])]
        machines = {node.name: self._with_slow_start(node) for node in self._nodes}
        self.cluster = SimulatedCluster(machines, policy, slo, seed, prefix_cache=False)
        self._clock, self._dispatcher = self.cluster.clock, self.cluster.dispatcher
        self._workers = self._dispatcher.cluster.workers
        self._clock.run_until(math.inf)  # The workers' answers to joining.
        for role, size in self.sizes.items():
            nodes = [node for node in self._nodes if node.pool is role]
            for node in nodes[:size]:
                node.ready_s = -math.inf
            for node in nodes[size:]:
                self._dispatcher.worker_left(node.name)
        self._autoscaler = Autoscaler(self._dispatcher.cluster, self._clock.now_s, window_s)

    def run(self, arrivals: Iterable[Arrival], duration_s: float) -> list[Timeline]:
        """Autoscale and count machine time for `duration_s`, and then let the requests finish."""
        self._clock.run_process(self._control(duration_s))
        return self.cluster.run(arrivals)

    def _with_slow_start(self, node: _Node) -> Machine:
        def step_s(work: StepWork) -> float:
            is_new = self._clock.now_s < (node.ready_s or 0) + self._start_up.slow_for_s
            return node.machine.step_s(work) * (self._start_up.slowdown if is_new else 1)

        return node.machine._replace(step_s=step_s)

    def _control(self, duration_s: float) -> Iterator[float]:
        """What `serve` and the scheduler do between them."""
        seen, timelines = 0, self.cluster.timelines
        while self._clock.now_s < duration_s:
            yield _TICK_S
            for timeline in timelines[seen:]:
                self._autoscaler.meter.record_arrival(timeline.request)
            seen = len(timelines)
            if sizes := self._autoscaler.tick(self._clock.now_s, self.sizes, self._limits):
                self.sizes = sizes
                self.size_history.append((self._clock.now_s, sizes))
                self._resize()
            for node in self._nodes:
                if node.ready_s is not None:
                    self.machine_s += _TICK_S
                    self._advance(node, node.ready_s)

    def _resize(self) -> None:
        now_s = self._clock.now_s
        for role, size in self.sizes.items():
            pool = [node for node in self._nodes if node.pool is role]
            kept = [n for n in pool if n.ready_s is not None and n.leaving_since_s is None]
            for node in sorted(kept, key=lambda node: node.ready_s or 0)[size:]:
                if worker := self._workers.get(node.name):
                    node.leaving_since_s, node.idle_ticks = now_s, 0
                    self._dispatcher.set_draining(worker, True)
                else:
                    node.ready_s = None
            free = (node for node in pool if node.ready_s is None)
            for node in itertools.islice(free, max(0, size - len(kept))):
                node.ready_s = now_s + self._start_up.duration_s

    def _advance(self, node: _Node, ready_s: float) -> None:
        now_s, worker = self._clock.now_s, self._workers.get(node.name)
        if worker is None and now_s >= ready_s:
            self._join(node)
        elif worker and node.leaving_since_s is not None:
            node.idle_ticks = 0 if self._dispatcher.uses(worker) else node.idle_ticks + 1
            if node.idle_ticks > 1:  # By now its last report has arrived.
                self._dispatcher.worker_left(node.name)
                node.ready_s = node.leaving_since_s = None
            elif now_s - node.leaving_since_s >= DRAIN_GRACE_S:
                self._dispatcher.migrator.empty(worker)

    def _join(self, node: _Node) -> None:
        scheduler, name = self.cluster.workers[node.name].scheduler, node.name
        # Its warm-up is as slow as its first steps.
        scheduler.cost_model = node.machine.cost_model.scaled(self._start_up.slowdown)
        sizes = (scheduler.pool.total_blocks, scheduler.max_sequences, scheduler.cost_model)
        self._dispatcher.worker_joined(
            WorkerState(name, node.pool, name, *sizes, scheduler.step_tokens, scheduler.kv.rules)
        )
