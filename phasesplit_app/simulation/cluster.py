"""A simulated cluster, whose steps compute nothing but take as long as a real machine's.

Scheduling decisions come from the real dispatcher, its policy and each worker's scheduler.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from phasesplit.core.events import Cancel, Command, Event, Job, Release, Token
from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepWork
from phasesplit.core.step_io import MAX_SEQUENCES, StepOutput
from phasesplit.engine.scheduling.batching import work_of
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit_app.simulation.clock import Clock
from phasesplit_app.simulation.steady_decodes import SteadyDecodes
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.placement import Placement
from router.scheduling.policies import POLICIES, PolicyName
from router.scheduling.request import Attempt, Request
from router.scheduling.worker_state import Role, WorkerState

MESSAGE_S, STEP_NOISE = 0.0003, 0.05
"""One-way latency between router and worker, and the log-normal sigma of a step's time."""
_TICK_S = 0.25
_DRIFT_S = 1.0
"""The time over which a machine's speed drifts, as measured between the steps of CPU workers."""
_STEPS_PER_REPORT = 24
"""With `fast_decodes`, a worker that has only steady decodes reports once in this many steps."""
_TOKEN = SampledToken(0)
_NO_WORK = StepWork(1, 0, 0, 0, 0)

Arrival = tuple[float, list[int], int, bytes]
"""(arrival time in seconds, prompt token ids, tokens to generate, tenant)."""


class Overheads(NamedTuple):
    """The time that other work on a worker's cores takes from its steps, for each unit of it."""

    request_s: float = 0.0
    prompt_token_s: float = 0.0
    output_token_s: float = 0.0
    step_s: float = 0.0
    kv_chunk_s: float = 0.0
    """For sending or receiving the KV of one prefill chunk. `kv_token_s` adds to it."""
    kv_token_s: float = 0.0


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
    overheads: Overheads = Overheads()
    drift: float = 0.0
    """The log-normal sigma of its speed, which consecutive steps share. `STEP_NOISE` adds to it."""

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
        fast_decodes: bool = False,
        unique_prompts: bool = False,
    ) -> None:
        """`machines` is keyed by worker name, which begins with the role, as in "prefill-0".

        With `fast_decodes`, workers use `SteadyDecodes`. The router and the timelines then learn of
        most tokens late, though with their true times.

        `unique_prompts` is for a cluster without `prefix_cache`. Requests are then routed as if it
        had one that no prompt hits, which breaks ties between workers in another way.
        """
        self.fast_decodes, self._unique_prompts = fast_decodes, unique_prompts
        self.clock, self.rng = Clock(), random.Random(seed)
        state = ClusterState(POLICIES[policy].allows_borrowing, slo)
        self.dispatcher = _Dispatcher(self, state, policy)
        self.workers = {name: _Worker(self, name, machine) for name, machine in machines.items()}
        self.timelines: list[Timeline] = []
        self.role_history: list[int] = []
        """The size of the prefill pool at each tick."""
        self.steps = self.max_decode_batch = 0
        self.link_wait_s = 0.0
        """Total time for which finished prefills waited for their KV to cross the link."""
        self.decode_time_s = self.decode_time_beside_prefill_s = 0.0
        """Step times, summed over decoding sequences: all, and the part that prefill chunks add."""
        self.queued_ticks = self.ticks_without_room = 0
        """The ticks at which a request was queued, and those at which no worker had room for it."""
        self._timeline_of: dict[Request, Timeline] = {}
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
            if waiting := next(iter(dispatcher.queue), None):
                self.queued_ticks += 1
                self.ticks_without_room += not waiting.demand.has_room_in(dispatcher.cluster)
            assert not (self.clock.is_empty and dispatcher.active), "a request makes no progress"
        self._is_ticking = False

    def _submit(self, prompt_ids: list[int], max_tokens: int, tenant: bytes) -> Timeline:
        timeline = Timeline(self.clock.now_s)
        hashes = short_block_hashes(self._scope, prompt_ids)
        if self._unique_prompts and len(prompt_ids) > BLOCK_TOKENS:
            hashes = [len(self.timelines) << 32]  # The low bits are for the layer group.
        sharing = (tenant, self._scope, hashes)
        timeline.request = Request(
            prompt_ids,
            SamplingParams(max_tokens),
            lambda: timeline.token_times_s.append(self.clock.now_s),
            *sharing,
        )
        if self.fast_decodes:
            self._timeline_of[timeline.request] = timeline
        self.dispatcher.submit(timeline.request)
        return timeline

    def _add_tokens(self, attempt_id: int, sampled_s: list[float], previous_s: float) -> None:
        """Give the router a steady decode's tokens, as the reports of their steps would have."""
        if self.clock.now_s <= previous_s + MESSAGE_S:  # The token before them is on its way.
            self.clock.after(MESSAGE_S, self._add_tokens, attempt_id, sampled_s, -math.inf)
        elif request := self.dispatcher.active.get(attempt_id):
            request.tokens += [_TOKEN] * len(sampled_s)
            self.dispatcher.running_shares.tokens[request.tenant] += len(sampled_s)
            self._timeline_of[request].token_times_s += [each + MESSAGE_S for each in sampled_s]

    def _send(self, name: str, command: Command) -> None:
        self.clock.after(MESSAGE_S, self.workers[name].handle_command, command)


class _Dispatcher(Dispatcher):
    def __init__(
        self, simulated: SimulatedCluster, state: ClusterState, policy: PolicyName
    ) -> None:
        super().__init__(state, POLICIES[policy], simulated._send, lambda: simulated.clock.now_s)
        self._simulated = simulated

    def move(self, request: Request, placement: Placement) -> Attempt:
        """A stream continues from the tokens that the router has, so it must have them all."""
        if self._simulated.fast_decodes and (old := request.attempt):
            self._simulated.workers[old.decode.name].steady.put_back(old.id)
        return super().move(request, placement)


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
        self.steady = SteadyDecodes(self.scheduler, cluster._add_tokens)
        self._cluster, self._clock = cluster, cluster.clock
        self._name, self._machine = name, machine
        self._is_stepping = False
        self._fetches: dict[int, _Fetch] = {}
        """Transfers from this worker, by attempt id."""
        self._sending_until_s = self._receiving_until_s = 0.0
        self._overhead_s = 0.0
        """The overheads since the last step began, which delay the next."""
        self._drift = self._drifted_s = 0.0
        self._held_tokens: list[Event] | None = None
        """In a step that has only steady decodes: the first tokens that wait for its end."""

    def handle_command(self, command: Command) -> None:
        if isinstance(command, Job) and not command.kv_source:
            costs = self._machine.overheads
            self._overhead_s += costs.request_s + costs.prompt_token_s * len(command.prompt_ids)
        if (new := self.steady.apply(command)) and new.awaiting_kv:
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
                for worker in (self, receiver):
                    costs = worker._machine.overheads
                    worker._overhead_s += costs.kv_chunk_s + costs.kv_token_s * (span[1] - span[0])
            if source.first_sampled:
                done_s = max(fetch.done_s, soonest_s := self._clock.now_s + 3 * MESSAGE_S)
                self._cluster.link_wait_s += done_s - soonest_s
                self._clock.at(done_s, fetch.receiver._receive, self._fetches.pop(attempt_id))

    def _receive(self, fetch: _Fetch) -> None:
        if not fetch.sequence.ended:
            self.scheduler.receive_kv(fetch.sequence, _TOKEN, 0)
            # The scheduler holds a first token until the current step ends, if it knows of one.
            if self._held_tokens is not None and isinstance(self.scheduler.events[-1], Token):
                self._held_tokens.append(self.scheduler.events.pop())
            self._wake()

    def _wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.run_process(self._run_steps())
        self._report()

    def _run_steps(self) -> Iterator[float]:
        scheduler, steady, unreported_steps = self.scheduler, self.steady, 0
        while (step := steady.plan()) or steady:
            self._report(even_if_unchanged=unreported_steps == _STEPS_PER_REPORT)
            unreported_steps = 0 if step else unreported_steps % _STEPS_PER_REPORT + 1
            began_s, work = self._clock.now_s, steady.added_to(work_of(step) if step else _NO_WORK)
            self._held_tokens = None if step else []
            yield (took_s := self._step_s(work))
            if step:
                scheduler.commit(step, StepOutput([_TOKEN for c in step if c.samples]), None)
            if step or unreported_steps == _STEPS_PER_REPORT:
                scheduler.cost_model = scheduler.cost_model.updated(work, took_s)
            if self._cluster.fast_decodes:
                scheduler.events += self._held_tokens or ()
                steady.commit(step, self._clock.now_s)
            if self._fetches:
                self._send_kv(began_s, [chunk.sequence.job.attempt_id for chunk in step])
        self._is_stepping, self._held_tokens = False, None
        self._overhead_s = 0.0
        self._report()

    def _step_s(self, work: StepWork) -> float:
        """Draw the time of the next step, and add the step to the cluster's statistics."""
        cluster, machine, decodes = self._cluster, self._machine, work.num_decodes
        noise = cluster.rng.gauss(0, STEP_NOISE)
        if sigma := machine.drift:  # An Ornstein-Uhlenbeck process, scaled to keep the mean time.
            kept = math.exp((self._drifted_s - self._clock.now_s) / _DRIFT_S)
            self._drift = self._drift * kept + cluster.rng.gauss(0, sigma * math.sqrt(1 - kept**2))
            self._drifted_s = self._clock.now_s
            noise += self._drift - sigma**2 / 2
        mean_s, costs = machine.step_s(work), machine.overheads
        overhead_s = self._overhead_s + costs.step_s + costs.output_token_s * decodes
        self._overhead_s = 0.0
        cluster.steps += 1
        cluster.max_decode_batch = max(cluster.max_decode_batch, decodes)
        cluster.decode_time_s += mean_s * decodes
        if decodes and work.prefill_tokens:
            alone_s = machine.step_s(StepWork(1, 0, 0, decodes, work.decode_context_tokens))
            cluster.decode_time_beside_prefill_s += (mean_s - alone_s) * decodes
        return mean_s * math.exp(noise) + overhead_s

    def _report(self, even_if_unchanged: bool = False) -> None:
        if even_if_unchanged or self.scheduler.has_report:
            reported = self._cluster.dispatcher.worker_reported
            self._clock.after(MESSAGE_S, reported, self._name, self.steady.report())
