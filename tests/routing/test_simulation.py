import inspect
import sys
import textwrap
from collections import Counter

import pytest

from phasesplit.core.kv.cache_rules import CacheRules
from phasesplit.engine.scheduling.kv_manager import KvManager
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.scheduling.state_manager import StateManager
from phasesplit.engine.scheduling.tier_manager import TierManager
from router.scheduling.dispatcher import Dispatcher
from router.scheduling.placement import Demand, Reason
from router.scheduling.policies import PolicyName
from router.scheduling.queue_placer import QueuePlacer
from tests.simulator.__main__ import FIRST_LAYER_GROUP_SEED, run_seeds
from tests.simulator.greedy import GreedyWorld

BUGS = {
    "an early free": (
        Scheduler._free_if_unused,
        "if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:",
        "if sequence.ended and not sequence.steps_in_flight and not hasattr(sequence, 'freed'):\n"
        "        sequence.freed = self.pool.release(sequence.blocks)\n"
        "    if sequence.ended and not sequence.steps_in_flight and not sequence.transfers:\n"
        "        sequence.blocks = []",
        "a free block was used",
    ),
    "a leaked count": (
        Dispatcher._deactivate,
        "attempt.decode.cancel_reservation(attempt.id)",
        "pass",
        "a count leaked|stopped making progress|a worker could have admitted",
    ),
    "a block shared before it is whole": (
        Scheduler.admit,
        "self.sequences[job.attempt_id] = sequence",
        "self.sequences[job.attempt_id] = sequence\n"
        "    for block, key in zip(sequence.blocks, sequence.block_hashes):\n"
        "        self.pool.cache_block(block, key, False)",
        "wrong tokens|a shared block was written",
    ),
    "a scope that is ignored": (
        Dispatcher._send_job,
        "cache_scope=request.cache_scope",
        "cache_scope=b'one for all'",
        "wrong tokens|the router has another cache",
    ),
    "shared blocks that count twice": (
        Demand.new_blocks_on,
        " - shared_blocks",
        "",
        "a worker could have admitted",
    ),
    "a rejected draft whose KV is kept": (
        KvManager.commit,
        "sequence.num_scheduled_tokens = end",
        "end = sequence.num_scheduled_tokens = len(sequence.token_ids) - 1\n"
        "        self.advance(sequence, chunk.end)",
        "wrong tokens|a shared block was written",
    ),
    "a block that is saved after its eviction": (
        TierManager.finish_save,
        "unwatch(each.key)",
        "unwatch(each.key) or True",
        "wrong tokens",
    ),
    "a load that is trusted to be whole": (
        TierManager.finish_load,
        "entries = self.loads.pop(sequence).entries",
        "entries = self.loads.pop(sequence).entries\n    loaded = {each.key for each in entries}",
        "wrong tokens",
    ),
    "a repeated token": (
        Dispatcher._handle,
        "event.position == len(request.tokens)",
        "event.position <= len(request.tokens)",
        "wrong tokens",
    ),
}


UNFAIRNESS = {
    "no preemption": (
        QueuePlacer._preempt_for,
        "choose_victims(self._cluster, self._shares, first, waiting, is_retry)",
        "[]",
    ),
    "resubmitted requests pass every key": (
        QueuePlacer._place_next,
        "each != self._preempting_for",
        "not self._queue.of_tenant(each)[0].is_resubmitted",
    ),
}


@pytest.mark.slow
def test_500_seeds_pass_and_reach_every_kind_of_trouble():
    seen = run_seeds(range(500))

    endings = ("finished", "left", "failed", "NO_CAPACITY", "PREEMPTED", "TRANSFER_FAILED")
    assert all(seen[kind] for kind in (*endings, "poisonings", "worker losses", "router losses"))
    assert all(
        seen[kind]
        for kind in (
            *PolicyName,
            *Reason,
            "cache hits",
            "role changes",
            "pauses",
            "outgrown",
            "later choices",
            "admission checks",
            "kv_tier_loaded_tokens",
            "partial loads",
            "saves of evicted blocks",
        )
    )
    assert 0 < seen["accepted_draft_tokens"] < seen["draft_tokens"]


LAYER_GROUP_SEEDS = range(FIRST_LAYER_GROUP_SEED, FIRST_LAYER_GROUP_SEED + 150)
LAYER_GROUP_BUGS = {
    "a window that is freed too early": (
        CacheRules.first_block,
        "boundary + 1 - window",
        "boundary + 17 - window",
        "a free block was used",
    ),
    "the state after a rejected draft": (
        StateManager.commit,
        "if is_rejected:",
        "if False:",
        "wrong tokens",
    ),
    "a saved state that is still written": (
        StateManager.begin,
        "source, sequence.state_slot)",
        "source, source if source >= 0 else sequence.state_slot)",
        "state was written|wrong tokens",
    ),
}


@pytest.mark.slow
def test_models_with_windows_and_state_pass_the_same_faults():
    seen = run_seeds(LAYER_GROUP_SEEDS)
    kinds = ("cache hits", "PREEMPTED", "TRANSFER_FAILED", "worker losses", Reason.MIGRATED)
    assert all(seen[kind] for kind in (*kinds, "accepted_draft_tokens", "kv_tier_loaded_tokens"))


@pytest.mark.parametrize("bug", LAYER_GROUP_BUGS)
def test_a_planted_bug_in_layer_groups_is_caught(monkeypatch, bug):
    *change, complaint = LAYER_GROUP_BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(LAYER_GROUP_SEEDS)


def test_a_seed_replays():
    assert run_seeds(range(20)) == run_seeds(range(20))


def run_greedy_worlds():
    return sum((GreedyWorld(seed).run() for seed in range(25)), Counter())


@pytest.mark.slow
def test_a_greedy_key_delays_the_others_by_only_a_few_steps():
    seen = run_greedy_worlds()
    assert all(seen[kind] for kind in (*PolicyName, "resubmissions", "PREEMPTED"))


@pytest.mark.parametrize("unfairness", UNFAIRNESS)
def test_a_planted_unfairness_is_caught(monkeypatch, unfairness):
    plant(monkeypatch, *UNFAIRNESS[unfairness])
    with pytest.raises(AssertionError, match="another key waited"):
        run_greedy_worlds()


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *change, complaint = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(range(500))


def plant(monkeypatch, method, good, bad):
    module, source = sys.modules[method.__module__], textwrap.dedent(inspect.getsource(method))
    assert source.count(good) == 1
    planted = {}
    exec(source.replace(good, bad), vars(module), planted)
    monkeypatch.setattr(f"{method.__module__}.{method.__qualname__}", planted[method.__name__])
