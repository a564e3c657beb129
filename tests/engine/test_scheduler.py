"""The scheduler's decisions, with no model behind them."""

from collections import deque

from hypothesis import given, strategies

from phasesplit.core.events import Accepted, Cancel, Ended, EndReason, Job, Release, Token
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.engine.scheduling.scheduler import Scheduler
from tests.support.stepping import advance, commit


def job(attempt_id, prompt_tokens, max_tokens=100, **fields):
    return Job(attempt_id, [5] * prompt_tokens, [], SamplingParams(max_tokens), **fields)


def test_a_prompt_with_one_token_left_is_a_prefill_and_comes_after_the_decodes():
    scheduler = Scheduler(100, 8, 4)
    scheduler.apply(job(0, 9))
    assert advance(scheduler) == [(0, 0, 8)]
    scheduler.receive_kv(scheduler.apply(job(1, 4, kv_source="peer")), SampledToken(7), 0)
    step = [(c.sequence.job.attempt_id, c.end - c.start, c.is_prefill) for c in scheduler.plan()]
    assert step == [(1, 1, False), (0, 1, True)]


def test_a_released_job_has_finished_and_a_cancelled_one_has_not():
    scheduler = Scheduler(100, 8, 4)
    for command in (job(0, 4), job(1, 4), Release(0), Cancel(1)):
        scheduler.apply(command)
    assert endings(scheduler) == [(0, EndReason.FINISHED), (1, EndReason.CANCELLED)]


def endings(scheduler):
    return [(each.attempt_id, each.reason) for each in scheduler.events if isinstance(each, Ended)]


def test_streams_go_first_and_prompts_share_what_is_left_of_the_budget():
    scheduler = Scheduler(100, step_tokens=10, max_sequences=9)
    scheduler.admit(job(0, 4))
    scheduler.admit(job(1, 20))
    assert advance(scheduler) == [(0, 0, 4), (1, 0, 6)]
    scheduler.admit(job(2, 3))
    assert advance(scheduler) == [(0, 4, 5), (2, 0, 3), (1, 6, 12)]
    assert advance(scheduler) == [(0, 5, 6), (2, 3, 4), (1, 12, 20)]


def test_blocks_grow_with_the_sequence():
    scheduler = Scheduler(100, 100, 9)
    scheduler.admit(job(0, 15))
    used = [advance(scheduler) and scheduler.pool.used_blocks for _ in range(19)]
    assert used == [1] * 2 + [2] * 16 + [3]


def test_a_job_without_room_is_refused_at_once_and_holds_nothing():
    scheduler = Scheduler(3, 100, max_sequences=2)
    admitted = [
        scheduler.admit(job(i, tokens)) is not None for i, tokens in enumerate([1, 33, 1, 1])
    ]
    assert admitted == [True, False, True, False]
    assert scheduler.pool.used_blocks == 2


def test_preemption_takes_the_youngest_that_is_not_in_transfer():
    scheduler = Scheduler(5, 100, 9)
    for each in (
        job(0, 16),
        job(1, 2),
        job(2, 2),
        job(3, 2, prefill_only=True),
        job(4, 2, kv_source="x"),
    ):
        scheduler.admit(each)
    advance(scheduler)
    assert advance(scheduler) == [(0, 16, 17), (1, 2, 3)]
    assert endings(scheduler) == [(2, EndReason.PREEMPTED)]


def test_the_oldest_waits_rather_than_being_preempted():
    scheduler = Scheduler(2, 100, 9)
    scheduler.admit(job(0, 16))
    scheduler.admit(job(1, 2, kv_source="x"))
    advance(scheduler)
    assert advance(scheduler) == []
    assert endings(scheduler) == []


def test_a_cancelled_sequence_keeps_its_blocks_until_its_step_and_transfer_stop():
    scheduler = Scheduler(4, 100, 9)
    sequence = scheduler.admit(job(0, 20, prefill_only=True))
    scheduler.begin_transfer(sequence)
    step = scheduler.plan()
    scheduler.end(sequence, EndReason.CANCELLED)
    commit(scheduler, step)
    assert (scheduler.pool.used_blocks, endings(scheduler)) == (2, [])
    scheduler.finish_transfer(sequence)
    assert scheduler.pool.used_blocks == 0
    assert scheduler.events == [Accepted(0), Ended(0, EndReason.CANCELLED)]


@given(strategies.randoms(use_true_random=True), strategies.sampled_from([1, 2]))
def test_no_block_is_shared_or_lost_and_every_job_ends_once(random, steps_in_flight):
    scheduler = Scheduler(8, step_tokens=random.randint(1, 40), max_sequences=5)
    waiting = [job(i, random.randint(1, 60), random.randint(1, 60)) for i in range(15)]
    jobs, launched = list(waiting), deque()
    while waiting or scheduler.sequences:
        if waiting and random.random() < 0.2:
            scheduler.admit(waiting.pop())
        if scheduler.sequences and random.random() < 0.01:
            scheduler.end(random.choice(list(scheduler.sequences.values())), EndReason.CANCELLED)
        step = scheduler.plan()
        assert step or launched or not scheduler.sequences, "it is stuck"
        assert sum(chunk.end - chunk.start for chunk in step) <= scheduler.step_tokens
        launched += [step] if step else []
        held = [block for each in scheduler.sequences.values() for block in each.blocks]
        held = [block for block in held if block != NO_BLOCK]
        assert len(held) == len(set(held)) == scheduler.pool.used_blocks
        assert all(p.sequence in scheduler.sequences.values() for s in launched for p in s)
        if len(launched) >= (steps_in_flight if step else 1):
            commit(scheduler, launched.popleft())
    assert sorted(attempt for attempt, _ in endings(scheduler)) == list(range(15))
    for attempt, reason in endings(scheduler):
        tokens = [e for e in scheduler.events if isinstance(e, Token) and e.attempt_id == attempt]
        assert [token.position for token in tokens] == list(range(len(tokens)))
        assert (reason == EndReason.FINISHED) == (len(tokens) == jobs[attempt].sampling.max_tokens)
