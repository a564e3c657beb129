"""A cluster, its callers and its faults, all drawn from one seed."""

import random
from collections import Counter
from copy import copy
from dataclasses import replace

from phasesplit import Unavailable
from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes, short_hash
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.core.sampling import SamplingParams
from phasesplit_app.simulation.clock import Clock
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.crashes import MAX_CRASHES, SUSPECT_AFTER_CRASHES
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.policies import POLICIES
from router.scheduling.request import Request, RequestState
from router.scheduling.worker_state import Role, WorkerState
from tests.simulator.admission import check_admission
from tests.simulator.network import Link
from tests.simulator.toy_model import POISON, STOP, tenant_of, undisturbed
from tests.simulator.worker import Worker

_POOLS = [(1, 1, 0), (2, 2, 0), (1, 3, 0), (0, 0, 1), (0, 0, 2), (1, 1, 1), (2, 0, 1)]
_FAULTS_END_S = 12
_ALL_DONE_BY_S = 800


class Caller:
    """Keeps the tokens that it has read, and resumes from them, as the client library does."""

    first_choice = dispatcher = None
    choices = 1

    def __init__(self, world):
        chance, self._world = world.chance, world
        total_tokens = chance.randint(2, world.longest_request_tokens())
        max_tokens = chance.randint(1, min(total_tokens - 1, 45))
        self.prompt_ids = [chance.randrange(1, 50) for _ in range(total_tokens - max_tokens)]
        seed = chance.getrandbits(32) + chance.choice([0, 0, 0, 1, 2]) * 2**32
        self.sampling = SamplingParams(max_tokens, seed=seed, stop_token_ids=frozenset([STOP]))
        if world.callers and chance.random() < 0.6:  # It repeats or continues another's text.
            earlier = chance.choice(world.callers)
            text = earlier.prompt_ids + undisturbed(
                earlier.prompt_ids, earlier.sampling, world.rules
            )
            shared = min(len(text), len(self.prompt_ids))
            self.prompt_ids[:shared] = text[:shared]
        self._uses_cache = chance.random() < 0.9
        self.is_open_ended = chance.random() < 0.25
        if self.is_open_ended:  # As the validator does, it allows what fits in the largest pool.
            largest_tokens = max(max(world.blocks.values()) * BLOCK_TOKENS, total_tokens)
            room_tokens = largest_tokens - len(self.prompt_ids)
            self.sampling = replace(self.sampling, max_tokens=room_tokens)
        self.token_ids, self.outcome, self.request = [], None, None

    def another_choice(self):
        self.choices = 2
        other = copy(self)
        other.sampling = replace(
            self.sampling, seed=self.sampling.seed ^ self._world.chance.getrandbits(32)
        )
        other.token_ids, other.first_choice = [], self
        return other

    def send(self):
        if self.outcome is None and (dispatcher := self._world.dispatcher) is None:
            self.request = None
            self._world.clock.after(1, self.send)
        elif self.outcome is None:
            tenant = bytes([tenant_of(self.sampling)])
            scope = cache_scope_of(tenant, "") if self._uses_cache else b""
            sharing = (tenant, scope, short_block_hashes(scope, self.prompt_ids))
            self.request = Request(
                self.prompt_ids, self.sampling, self._read, *sharing, resumed_ids=self.token_ids[:]
            )
            self.request.is_open_ended, self.request.num_choices = self.is_open_ended, self.choices
            if (first := self.first_choice) and first.dispatcher is dispatcher:
                self.request.first_choice = first.request
                self._world.seen["later choices"] += 1
            self.dispatcher = dispatcher
            dispatcher.submit(self.request)
            if self.request.finish_reason:
                self._end("finished")

    def leave(self):
        if self.outcome is None:
            self._end("left")
            if self.request:
                self._world.dispatcher.cancel(self.request)

    def lose_router(self):
        if self.request and self.outcome is None:
            del self.token_ids[max(0, len(self.token_ids) - self._world.chance.randrange(3)) :]
            self.send()

    def _read(self):
        assert self.outcome is None, f"a request that had {self.outcome} was heard from again"
        if self.request.error:
            assert isinstance(self.request.error, Unavailable)
            self._end("failed")
        else:
            # Only an open-ended reply may end without a new token.
            if not (self.is_open_ended and len(self.token_ids) == len(self.request.tokens)):
                self.token_ids.append(self.request.tokens[-1].token_id)
            if self.request.finish_reason:
                if self.request.attempt:
                    self._world.seen[self.request.attempt.placement.reason] += 1
                self._world.seen["cache hits"] += self.request.cached_tokens > 0
                self._end("finished")
            elif self._world.chance.random() < self._world.PAUSE_CHANCE:
                self._pause()

    def _pause(self):
        """As when the caller stops reading for a while."""
        world, dispatcher, request = self._world, self._world.dispatcher, self.request

        def resume():
            if dispatcher is world.dispatcher and request.state is RequestState.PAUSED:
                dispatcher.resume(request)

        world.seen["pauses"] += 1
        dispatcher.pause(request)
        world.clock.after(world.chance.expovariate(5), resume)

    def _end(self, outcome):
        self.outcome = outcome
        self._world.seen[outcome] += 1


class World:
    BLOCKS, STEP_TOKENS, MAX_SEQUENCES = [2, 3, 5, 8, 20], [5, 16, 64], [2, 4, 16]
    """Each worker draws one of each."""
    PAUSE_CHANCE = 0.01
    rules = CacheRules()

    def __init__(self, seed, policy=None):
        chance = self.chance = random.Random(seed)
        self.clock, self.seen = Clock(), Counter()
        sizes = zip(Role, chance.choice(_POOLS), strict=True)
        names = [f"{role}-{index}" for role, size in sizes for index in range(size)]
        self.blocks = {name: chance.choice(self.BLOCKS) for name in names}
        self._smallest_blocks = min(self.blocks.values())
        self.disks = {f"host-{index}": {} for index in range(chance.choice([0, 0, 1, 2]))}
        self.workers = {name: Worker(self, name) for name in names}
        self.callers = []
        for _ in range(chance.randint(1, 14)):
            self.callers.append(caller := Caller(self))
            if chance.random() < 0.1:
                self.callers += [caller.another_choice() for _ in range(chance.randint(1, 3))]
        self.dispatcher = None
        self._links, self._broken_pairs = {}, set()
        drawn_policy = chance.choice(list(POLICIES))
        self._policy = POLICIES[policy or drawn_policy]
        self.seen[policy or drawn_policy] += 1
        self._slo = Slo(chance.choice([0, 0.01, 1]), chance.choice([0, 0.01, 0.2]))

    def longest_request_tokens(self):
        return self._smallest_blocks * BLOCK_TOKENS

    def run(self):
        """Return what happened, or raise AssertionError."""
        chance, clock = self.chance, self.clock
        self._start_router()
        clock.run_process(self._tick())
        if chance.random() < 0.15:
            self.callers[0].prompt_ids[0] = POISON
        sent_s = 0
        for caller in self.callers:
            if not caller.first_choice:
                sent_s = chance.uniform(0, chance.choice([0.1, 5]))
            clock.after(sent_s, caller.send)
            if chance.random() < 0.15:
                clock.after(sent_s + chance.expovariate(2), caller.leave)
        faults = [
            self._kill_worker,
            self._cut_link,
            self._kill_router,
            self._break_pair,
            self._drain,
            self._change_role,
        ]
        for fault in chance.choices(faults, k=chance.choice([0, 1, 3, 8])):
            clock.after(chance.uniform(0, chance.choice([2, _FAULTS_END_S])), fault)
        assert clock.run_until(_ALL_DONE_BY_S), "the system stopped making progress"
        self._check()
        return self.seen

    def delay_s(self):
        return self.chance.expovariate(100) * (20 if self.chance.random() < 0.02 else 1)

    def can_fetch(self, receiver, sender):
        is_broken = (receiver.name, sender.name) in self._broken_pairs
        return not is_broken and self.chance.random() > 0.003

    def report(self, worker, link, report):
        def receive(report):
            self.seen.update(e.reason.name for e in report.events if hasattr(e, "reason"))
            self.seen.update(report.counts._asdict())
            self.dispatcher.worker_reported(worker.name, report)
            self.clock.after(0, self._check_admission)

        link.send("up", receive, report)

    def crash(self, worker, by_poison=False):
        def restart():
            # Any size that still holds every request with a `max_tokens`.
            sizes = [each for each in self.BLOCKS if each >= self._smallest_blocks]
            self.blocks[worker.name] = self.chance.choice(sizes)
            self.workers[worker.name] = Worker(self, worker.name)
            self._connect(worker.name)

        worker.is_alive = False
        self.seen["poisonings" if by_poison else "worker losses"] += 1
        self._lose(worker.name, noticed_after_s=self.chance.choice([0.01, 4]))
        self.clock.after(self.chance.uniform(0.1, 8), restart)

    def _connect(self, name):
        worker = self.workers[name]
        if self.dispatcher and worker.is_alive and name not in self._links:
            self._links[name] = link = Link(self.clock, self.delay_s)
            link.send("down", worker.relink, link)
            scheduler = worker.scheduler
            sizes = (scheduler.pool.total_blocks, scheduler.max_sequences, scheduler.cost_model)
            state = WorkerState(
                name, Role(name[:-2]), name, *sizes, scheduler.step_tokens, scheduler.kv.rules
            )
            self.dispatcher.worker_joined(state)

    def _lose(self, name, noticed_after_s):
        def notice():
            if self._links.get(name) is link:
                del self._links[name]
                self.dispatcher.worker_left(name)
                self.clock.after(self.chance.uniform(0, 2), self._connect, name)

        if link := self._links.get(name):
            link.is_cut = True
            self.clock.after(noticed_after_s, notice)

    def _send(self, name, command):
        self._links[name].send("down", self.workers[name].handle_command, command)

    def _start_router(self):
        first_id = self.chance.getrandbits(62)
        cluster = ClusterState(self._policy.allows_borrowing, self._slo)
        self.dispatcher = Dispatcher(
            cluster, self._policy, self._send, lambda: self.clock.now_s, first_id
        )
        for name in self.workers:
            self.clock.after(self.delay_s(), self._connect, name)

    def _tick(self):
        while any(caller.outcome is None for caller in self.callers):
            yield 1
            if self.dispatcher:
                self.dispatcher.tick()

    def _any_worker(self):
        return self.chance.choice(list(self.workers.values()))

    def _kill_worker(self):
        if (worker := self._any_worker()).is_alive:
            self.crash(worker)

    def _cut_link(self):
        self.seen["worker losses"] += 1
        self._lose(self._any_worker().name, noticed_after_s=4)

    def _kill_router(self):
        if self.dispatcher:
            self.seen["router losses"] += 1
            for link in self._links.values():
                link.is_cut = True
            self.dispatcher, self._links = None, {}
            for caller in self.callers:
                caller.lose_router()
            self.clock.after(self.chance.uniform(0.1, 3), self._start_router)

    def _break_pair(self):
        self._broken_pairs.add((self._any_worker().name, self._any_worker().name))

    def _drain(self):
        dispatcher = self.dispatcher
        if dispatcher and (load := dispatcher.cluster.workers.get(self._any_worker().name)):
            dispatcher.set_draining(load, True)
            dispatcher.migrator.empty(load)
            self.clock.after(
                2, lambda: dispatcher is self.dispatcher and dispatcher.set_draining(load, False)
            )

    def _change_role(self):
        """Demand does this too, but these runs are too short for that."""
        cluster_state = self.dispatcher and self.dispatcher.cluster
        load = (
            cluster_state
            and cluster_state.allows_borrowing
            and cluster_state.workers.get(self._any_worker().name)
        )
        if load and load.role is not Role.MIXED:
            self.seen["role changes"] += 1
            self.dispatcher.rebalancer.switch_role(load)

    def _check_admission(self):
        """While no message is under way, the router knows all that the workers do."""
        workers = [self.workers[name] for name in self._links]
        is_quiet = all(link.is_quiet for link in self._links.values())
        if (
            is_quiet
            and self.dispatcher
            and self.dispatcher.queue
            and not any(w.is_stale for w in workers)
        ):
            self.seen["admission checks"] += check_admission(self.dispatcher, self.workers)

    def _check(self):
        # The poison may take this many of a bystander's tries before the two are kept apart.
        shared = min(
            self.seen["poisonings"], SUSPECT_AFTER_CRASHES * (1 + self.seen["router losses"])
        )
        for caller in self.callers:
            expected = undisturbed(caller.prompt_ids, caller.sampling, self.rules)
            length = len(caller.prompt_ids) + len(caller.token_ids)
            may_be_cut = caller.is_open_ended and length >= self._smallest_blocks * BLOCK_TOKENS
            is_whole = caller.outcome == "finished" and not may_be_cut
            wanted = expected if is_whole else expected[: len(caller.token_ids)]
            self.seen["outgrown"] += caller.outcome == "finished" and wanted != expected
            assert caller.token_ids == wanted, "a request got the wrong tokens"
            if caller.outcome == "failed" and POISON not in caller.prompt_ids:
                assert self.seen["worker losses"] + shared >= MAX_CRASHES, "a bystander failed"
        assert not self.dispatcher.queue, "a request leaked"
        assert not self.dispatcher.active, "a request leaked"
        assert not any(self.dispatcher.running_shares.share(bytes([t])) for t in range(3)), (
            "a count leaked"
        )
        for name, worker in self.workers.items():
            load, pool = self.dispatcher.cluster.workers[name], worker.scheduler.pool
            assert not any((*load.load, *load.borrowed_for, *load.preempting)), "a count leaked"
            states = worker.scheduler.kv.states.pool
            cached = map(short_hash, pool._block_by_hash | states._block_by_hash)
            assert load.short_hashes == set(cached), "the router has another cache"
            assert not states.used_blocks, "a state leaked"
            assert sorted(pool.take(pool.free_blocks)) == list(range(pool.total_blocks)), (
                "a block leaked"
            )
