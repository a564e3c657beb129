"""A cluster with no faults and no model, whose steps take as long as a machine's would."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from phasesplit.core.blocks import blocks_for
from phasesplit.core.events import Cancel, EndReason
from phasesplit.core.pace import Pace, StepRules
from phasesplit.core.prefixes import scope_of, tags_of
from phasesplit.core.sampling import Sampled, Sampling
from phasesplit.engine.scheduler import Scheduler
from phasesplit.engine.step_plan import work_of
from router.dispatcher import Dispatcher
from router.ledger import Role, WorkerLoad
from router.policies import POLICIES
from router.request import Request
from tests.simulator.network import Clock

_MESSAGE_S, _TICK_S, _MAX_SEQUENCES = 0.0003, 0.25, 256
_STEP_NOISE, _WARM_UP_ERROR = 0.05, 0.2
_TOKEN = Sampled(0)


class Machine(NamedTuple):
    """By default Llama-2-70B on 8 H100s, rounded from the timings in Splitwise's simulator."""

    pace: Pace = Pace(0.0295, 8.5e-5, 2e-9, 2.6e-4, 1e-7)
    kv_tokens: int = 1_400_000
    step_tokens: int = 2048
    link_token_s: float = 327_680 / 25e9


@dataclass(eq=False)
class Reply:
    arrived_s: float
    token_times_s: list[float] = field(default_factory=list)
    request: Request | None = None

    @property
    def ttft_s(self):
        return self.token_times_s[0] - self.arrived_s


class TimedCluster:
    def __init__(self, machines, policy, objective, seed=0, prefix_cache=True):
        """`machines` is by worker, and a worker's name begins with its role."""
        self.clock, self.chance = Clock(), random.Random(seed)
        self.dispatcher = Dispatcher(
            POLICIES[policy], self._send, lambda: self.clock.now_s, 0, objective=objective
        )
        self.workers = {name: _Worker(self, name, machine) for name, machine in machines.items()}
        self.replies, self.role_history = [], []
        self._scope = scope_of(b"", "") if prefix_cache else b""
        for name, worker in self.workers.items():
            sizes = (worker.scheduler.pool.total_blocks, _MAX_SEQUENCES, worker.scheduler.pace)
            role = Role(name.partition("-")[0])
            self.dispatcher.worker_joined(WorkerLoad(name, role, name, *sizes))

    def run(self, arrivals):
        """Take (time, prompt, tokens to generate, tenant) in order of time. Return the replies."""
        replies, has_more = self.replies, [True]

        def arrive():
            for time_s, prompt_ids, max_tokens, tenant in arrivals:
                yield max(0, time_s - self.clock.now_s)
                replies.append(self._submit(prompt_ids, max_tokens, tenant))
            has_more.clear()

        def tick():
            dispatcher = self.dispatcher
            while has_more or dispatcher.queue or dispatcher.active:
                yield _TICK_S
                dispatcher.tick()
                self.role_history.append(len(dispatcher.ledger.prefill_pool))

        self.clock.run_process(arrive())
        self.clock.run_process(tick())
        assert self.clock.run_until(self.clock.now_s + 1e5), "the system stopped making progress"
        return replies

    def _submit(self, prompt_ids, max_tokens, tenant):
        reply = Reply(self.clock.now_s)
        sharing = (tenant, self._scope, tags_of(self._scope, prompt_ids))
        reply.request = Request(
            prompt_ids,
            Sampling(max_tokens),
            lambda: reply.token_times_s.append(self.clock.now_s),
            *sharing,
        )
        self.dispatcher.submit(reply.request)
        return reply

    def _send(self, name, command):
        self.clock.after(_MESSAGE_S, self.workers[name].obey, command)


def pools(prefill, decode, mixed=0, machine=None):
    sizes = zip(Role, (prefill, decode, mixed), strict=True)
    return {f"{role}-{i}": machine or Machine() for role, size in sizes for i in range(size)}


class _Worker:
    def __init__(self, cluster, name, machine):
        blocks = blocks_for(machine.kv_tokens)
        self.scheduler = Scheduler(blocks, machine.step_tokens, _MAX_SEQUENCES)
        # It must learn its true pace, as a real one does.
        errors = (cluster.chance.lognormvariate(0, _WARM_UP_ERROR) for _ in range(5))
        self.scheduler.pace = Pace(
            *map(lambda price_s, error: price_s * error, machine.pace, errors)
        )
        self._cluster, self._clock, self._name, self._machine = (
            cluster,
            cluster.clock,
            name,
            machine,
        )
        self._is_stepping = False
        self._fetchers = {}
        """By attempt: who to tell of its first token."""
        self._link_free_at_s = 0

    def obey(self, command):
        scheduler = self.scheduler
        if isinstance(command, StepRules):
            scheduler.rules = command
        elif isinstance(command, Cancel):
            self._fetchers.pop(command.attempt_id, None)
            if sequence := scheduler.sequences.get(command.attempt_id):
                scheduler.end(sequence, EndReason.CANCELLED)
        elif (sequence := scheduler.admit(command)) and sequence.awaiting_kv:
            self._fetch(sequence, self._cluster.workers[command.kv_source])
        self._wake()

    def _fetch(self, sequence, sender):
        """The KV follows the prefill, so only what the link cannot keep up with is waited for."""
        tokens = sequence.known_tokens - sequence.cached_tokens
        start_s = max(self._link_free_at_s, self._clock.now_s)
        done_s = self._link_free_at_s = start_s + tokens * self._machine.link_token_s

        def receive(first):
            if not sequence.ended:
                self.scheduler.receive_kv(sequence, first, tokens)
                self._wake()

        def on_first_token(first):
            self._clock.at(max(done_s, self._clock.now_s + 3 * _MESSAGE_S), receive, first)

        sender._fetchers[sequence.job.attempt_id] = on_first_token
        sender._hand_off()

    def _hand_off(self):
        for attempt_id in list(self._fetchers):
            if (source := self.scheduler.sequences.get(attempt_id)) and source.first_sampled:
                self._fetchers.pop(attempt_id)(source.first_sampled)

    def _wake(self):
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.run_process(self._run_steps())
        self._report()

    def _run_steps(self):
        while step := self.scheduler.plan():
            self._report()
            priced_s = sum(map(lambda a, b: a * b, self._machine.pace, work_of(step)))
            yield (took_s := priced_s * self._cluster.chance.lognormvariate(0, _STEP_NOISE))
            self.scheduler.commit(step, [_TOKEN for piece in step if piece.samples], took_s)
            self._hand_off()
        self._is_stepping = False
        self._report()

    def _report(self):
        if self.scheduler.has_news:
            reported = self._cluster.dispatcher.worker_reported
            self._clock.after(_MESSAGE_S, reported, self._name, self.scheduler.report())
