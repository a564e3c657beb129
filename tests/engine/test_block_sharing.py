"""The block pool and the scheduler's use of it, with no model behind them."""

from collections import Counter, deque
from hashlib import sha256
from struct import pack

from hypothesis import given, strategies

from phasesplit.core.events import EndReason, Job
from phasesplit.core.kv.block_hashes import cache_scope_of, hash_blocks, short_hash
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.engine.scheduling.block_pool import BlockPool
from phasesplit.engine.scheduling.scheduler import Scheduler
from tests.support.stepping import advance, commit

SCOPE = cache_scope_of(b"", "")


def job(attempt_id, prompt_ids, max_tokens=1, **fields):
    return Job(
        attempt_id, list(prompt_ids), [], SamplingParams(max_tokens), cache_scope=SCOPE, **fields
    )


def keep(pool, *block_hashes, is_redundant=False):
    blocks = pool.take(len(block_hashes))
    for block, block_hash in zip(blocks, block_hashes, strict=True):
        pool.cache_block(block, block_hash, is_redundant)
    pool.release(blocks)


def evicted_by(pool, count):
    pool.changes(1000)
    pool.release(pool.take(count))
    return set(pool.changes(1000))


def test_a_key_is_a_sha256_chain_over_whole_blocks():
    first = sha256(SCOPE + pack("16I", *range(16))).digest()
    second = sha256(first + pack("16I", *range(16, 32))).digest()
    assert hash_blocks(SCOPE, range(47)) == [first, second]
    assert cache_scope_of(b"ab", "c") != cache_scope_of(b"a", "bc")


def test_eviction_takes_the_end_of_the_least_recently_used_chain():
    pool = BlockPool(4)
    keep(pool, b"a1", b"a2")
    keep(pool, b"b1", b"b2")
    pool.release(pool.acquire_cached([b"a1", b"a2"]))
    assert (pool.used_blocks, pool.cached_blocks) == (0, 4)
    assert [evicted_by(pool, count) for count in (1, 2, 3)] == [{b"b2"}, {b"b1"}, {b"a2"}]


def test_spare_copies_go_first_unless_they_are_few_or_were_used():
    pool = BlockPool(32)
    keep(pool, *(bytes([index]) for index in range(29)))
    for block_hash in (b"used", b"older", b"newer"):
        keep(pool, block_hash, is_redundant=True)
    pool.release(pool.acquire_cached([b"used"]))
    assert evicted_by(pool, 2) == {b"older", bytes([28])}


def test_prompts_that_arrive_together_compute_their_common_start_once():
    scheduler = Scheduler(100, step_tokens=24, max_sequences=9)
    for index in range(3):
        scheduler.admit(job(index, [*range(64), *[100 + index] * 5]))
    computed = Counter()
    while scheduler.sequences:
        for _, start, end in advance(scheduler):
            computed.update(range(start, end))
    assert [computed[position] for position in range(69)] == [1] * 64 + [3] * 5


def test_a_follower_takes_over_when_the_leader_is_cancelled():
    scheduler = Scheduler(100, step_tokens=24, max_sequences=9)
    leader, _ = (scheduler.admit(job(index, range(40))) for index in range(2))
    assert advance(scheduler) == [(0, 0, 24)]
    scheduler.end(leader, EndReason.CANCELLED)
    assert advance(scheduler) == [(1, 16, 40)]


def test_fetched_blocks_are_shared_only_once_they_are_verified():
    scheduler = Scheduler(100, 100, 9)
    fetching = scheduler.admit(job(0, range(32), max_tokens=9, kv_source="x"))
    assert scheduler.admit(job(1, range(32), kv_source="x")).cached_tokens == 0
    scheduler.receive_kv(fetching, SampledToken(7), 1)
    assert scheduler.admit(job(2, range(32), kv_source="x")).cached_tokens == 32


@given(strategies.randoms(use_true_random=True), strategies.sampled_from([1, 2]))
def test_every_block_holds_its_readers_tokens_and_is_counted_once(random, steps_in_flight):
    scheduler = Scheduler(10, step_tokens=random.randint(1, 40), max_sequences=6)
    texts = [[random.randrange(3) for _ in range(70)], [7] * 70]
    waiting = [
        job(
            index,
            random.choice(texts)[: random.randint(1, 70)],
            random.randint(1, 50),
            is_redundant_copy=random.random() < 0.3,
        )
        for index in range(20)
    ]
    pool, launched, written, short_hashes = scheduler.pool, deque(), {}, set()

    def slots(sequence):
        return [(block, offset) for block in sequence.blocks for offset in range(16)]

    while waiting or scheduler.sequences:
        if waiting and random.random() < 0.3:
            scheduler.admit(waiting.pop())
        if scheduler.sequences and random.random() < 0.02:
            scheduler.end(random.choice(list(scheduler.sequences.values())), EndReason.CANCELLED)
        step = scheduler.plan()
        assert step or launched or not scheduler.sequences, "it is stuck"
        launched += [step] if step else []
        held = {block for each in scheduler.sequences.values() for block in each.blocks}
        assert len(held - {NO_BLOCK}) == pool.used_blocks
        if len(launched) >= (steps_in_flight if step else 1):
            for chunk in (oldest := launched.popleft()):
                # A slot stands for the tokens up to its own. Every sampled token is 7.
                ids, own = [*chunk.sequence.token_ids, 7], slots(chunk.sequence)
                written |= {own[at]: ids[: at + 1] for at in range(chunk.start, chunk.end)}
                assert all(written[own[at]] == ids[: at + 1] for at in range(0, chunk.end, 5))
            commit(scheduler, oldest)
        report = scheduler.report()
        short_hashes = short_hashes.difference(report.removed_hashes).union(
            report.idle_hashes, report.used_hashes
        )
        assert short_hashes == set(map(short_hash, pool._block_by_hash))
    assert sorted(pool.take(10)) == list(range(10))
