"""A simulated cluster, whose steps compute nothing but take as long as a real machine's.

Scheduling decisions come from the real dispatcher, its policy and each worker's scheduler.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from phasesplit.core.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.cache_rules import CacheRules
from phasesplit.core.events import Cancel, Command, Release
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepWork
from phasesplit.core.step_io import MAX_SEQUENCES, StepOutput
from phasesplit.engine.scheduling.batching import work_of
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit_app.simulation.clock import Clock
from router.scheduling.cluster_state import ClusterState, Role, Slo, WorkerState
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Request

MESSAGE_S, STEP_NOISE = 0.0003, 0.05
"""One-way latency between router and worker, and the log-normal sigma of a step's time."""
_TICK_S = 0.25
_TOKEN = SampledToken(0)

Arrival = tuple[float, list[int], int, bytes]
"""(arrival time in seconds, prompt token ids, tokens to generate, tenant)."""


class Machine(NamedTuple):
    """The speed and capacity of one simulated worker."""

    step_s: Callable[[StepWork], float]
    """The true time of a step."""
    cost_model: StepCostModel
    """The scheduler's initial estimate of `step_s`. It is refined online, as in a real worker."""
    kv_tokens: int
    step_tokens: int
    link_token_s: float
    """The time to send or receive one token's KV."""
    rules: CacheRules = CacheRules()
    link_state_s: float = 0.0
    """The time to send or receive a recurrent state."""
    max_sequences: int = MAX_SEQUENCES

    def link_s(self, start: int, stop: int, prompt_tokens: int) -> float:
        """The time to move what a hand-off needs of the tokens from `start` to `stop`."""
        groups = range(self.rules.num_groups)
        firsts = (self.rules.first_block(group, prompt_tokens) * BLOCK_TOKENS for group in groups)
        tokens = sum(len(range(max(start, first), stop)) for first in firsts) / len(groups)
        return tokens * self.link_token_s + self.link_state_s * (stop == prompt_tokens)


@dataclass(eq=False)
class Timeline:
    """When one request arrived, and when each of its tokens reached the router."""

    arrived_s: float
    request: Request = field(init=False)
    token_times_s: list[float] = field(default_factory=list)

    @property
    def ttft_s(self) -> float:
        return self.token_times_s[0] - self.arrived_s


class SimulatedCluster:
    def __init__(
        self,
        machines: Mapping[str, Machine],
        policy: PolicyName,
        slo: Slo,
        seed: int = 0,
        prefix_cache: bool = True,
    ) -> None:
        """`machines` is keyed by worker name, which begins with the role, as in "prefill-0"."""
        self.clock, self.rng = Clock(), random.Random(seed)
        state = ClusterState(POLICIES[policy].allows_borrowing, slo)
        self.dispatcher = Dispatcher(state, POLICIES[policy], self._send, lambda: self.clock.now_s)
        self.workers = {name: _Worker(self, name, machine) for name, machine in machines.items()}
        self.timelines: list[Timeline] = []
        self.role_history: list[int] = []
        """The size of the prefill pool at each tick."""
        self.steps = self.max_decode_batch = 0
        self.link_wait_s = 0.0
        """Total time for which finished prefills waited for their KV to cross the link."""
        self._is_ticking = False
        self._scope = cache_scope_of(b"", "") if prefix_cache else b""
        for name, worker in self.workers.items():
            scheduler = worker.scheduler
            sizes = (scheduler.pool.total_blocks, scheduler.max_sequences, scheduler.cost_model)
            role = Role(name.partition("-")[0])
            self.dispatcher.worker_joined(
                WorkerState(name, role, name, *sizes, scheduler.step_tokens, scheduler.kv.rules)
            )

    def run(self, arrivals: Iterable[Arrival]) -> list[Timeline]:
        """Simulate until all requests end. `arrivals` is sorted by time, and is read lazily."""

        def arrive() -> Iterator[float]:
            for time_s, prompt_ids, max_tokens, tenant in arrivals:
                yield max(0, time_s - self.clock.now_s)
                self.timelines.append(self._submit(prompt_ids, max_tokens, tenant))
                if not self._is_ticking:
                    self.clock.run_process(self._tick())

        self.clock.run_process(arrive())
        self.clock.run_until(math.inf)
        return self.timelines

    def _tick(self) -> Iterator[float]:
        """Tick the dispatcher only while it has work, so idle time costs nothing to simulate."""
        dispatcher, self._is_ticking = self.dispatcher, True
        while dispatcher.queue or dispatcher.active:
            yield _TICK_S
            dispatcher.tick()
            self.role_history.append(len(dispatcher.cluster.prefill_pool))
            assert not (self.clock.is_empty and dispatcher.active), "a request makes no progress"
        self._is_ticking = False

    def _submit(self, prompt_ids: list[int], max_tokens: int, tenant: bytes) -> Timeline:
        timeline = Timeline(self.clock.now_s)
        sharing = (tenant, self._scope, short_block_hashes(self._scope, prompt_ids))
        timeline.request = Request(
            prompt_ids,
            SamplingParams(max_tokens),
            lambda: timeline.token_times_s.append(self.clock.now_s),
            *sharing,
        )
        self.dispatcher.submit(timeline.request)
        return timeline

    def _send(self, name: str, command: Command) -> None:
        self.clock.after(MESSAGE_S, self.workers[name].handle_command, command)


@dataclass
class _Fetch:
    """A KV transfer in progress, as its sender sees it."""

    receiver: "_Worker"
    sequence: Sequence
    sent_tokens: int
    done_s: float = 0.0


class _Worker:
    def __init__(self, cluster: SimulatedCluster, name: str, machine: Machine) -> None:
        blocks = blocks_for(machine.kv_tokens) * machine.rules.num_groups
        self.scheduler = Scheduler(
            blocks, machine.step_tokens, machine.max_sequences, machine.rules
        )
        self.scheduler.cost_model = machine.cost_model
        self._cluster, self._clock = cluster, cluster.clock
        self._name, self._machine = name, machine
        self._is_stepping = False
        self._fetches: dict[int, _Fetch] = {}
        """Transfers from this worker, by attempt id."""
        self._sending_until_s = self._receiving_until_s = 0.0

    def handle_command(self, command: Command) -> None:
        if (new := self.scheduler.apply(command)) and new.awaiting_kv:
            sender = self._cluster.workers[new.job.kv_source]
            sender._fetches[new.job.attempt_id] = _Fetch(self, new, new.cached_tokens)
            sender._send_kv(self._clock.now_s, [new.job.attempt_id])
        elif isinstance(command, Cancel | Release):
            self._fetches.pop(command.attempt_id, None)
        self._wake()

    def _send_kv(self, from_s: float, attempt_ids: Iterable[int]) -> None:
        """Send newly computed KV, and deliver the first token once the prefill is complete.

        KV is streamed layer by layer, so sending can start at `from_s`, when the step began.
        Transfers queue on both the sender's link and the receiver's.
        """
        for attempt_id in attempt_ids:
            fetch, source = self._fetches.get(attempt_id), self.scheduler.sequences.get(attempt_id)
            if not (fetch and source):
                continue
            if source.num_computed_tokens > fetch.sent_tokens:
                span = (fetch.sent_tokens, source.num_computed_tokens, source.num_prefill_tokens)
                receiver, fetch.sent_tokens = fetch.receiver, source.num_computed_tokens
                sending_s = self._machine.link_s(*span)
                receiving_s = receiver._machine.link_s(*span)
                self._sending_until_s = max(self._sending_until_s, from_s) + sending_s
                receiver._receiving_until_s = max(receiver._receiving_until_s, from_s) + receiving_s
                fetch.done_s = max(self._sending_until_s, receiver._receiving_until_s)
            if source.first_sampled:
                done_s = max(fetch.done_s, soonest_s := self._clock.now_s + 3 * MESSAGE_S)
                self._cluster.link_wait_s += done_s - soonest_s
                self._clock.at(done_s, fetch.receiver._receive, self._fetches.pop(attempt_id))

    def _receive(self, fetch: _Fetch) -> None:
        if not fetch.sequence.ended:
            self.scheduler.receive_kv(fetch.sequence, _TOKEN, 0)
            self._wake()

    def _wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.run_process(self._run_steps())
        self._report()

    def _run_steps(self) -> Iterator[float]:
        cluster = self._cluster
        while step := self.scheduler.plan():
            self._report()
            began_s, work = self._clock.now_s, work_of(step)
            cluster.steps += 1
            cluster.max_decode_batch = max(cluster.max_decode_batch, work.num_decodes)
            took_s = self._machine.step_s(work) * math.exp(cluster.rng.gauss(0, STEP_NOISE))
            yield took_s
            self.scheduler.commit(step, StepOutput([_TOKEN for c in step if c.samples]), took_s)
            if self._fetches:
                self._send_kv(began_s, [chunk.sequence.job.attempt_id for chunk in step])
        self._is_stepping = False
        self._report()

    def _report(self) -> None:
        if self.scheduler.has_report:
            reported = self._cluster.dispatcher.worker_reported
            self._clock.after(MESSAGE_S, reported, self._name, self.scheduler.report())
