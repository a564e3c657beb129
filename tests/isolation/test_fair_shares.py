"""One API key cannot take the sequence slots, the KV or the queue from another."""

import pytest

from phasesplit import Client, Overloaded
from phasesplit.core.events import Accepted, Cancel, Ended, EndReason, Job, KvReceived
from phasesplit.core.sampling import SamplingParams
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.rpc.credentials import CallerAccess
from router.scheduling import fair_queue
from router.scheduling.request import RequestState
from tests.support.cluster import Cluster, eventually
from tests.support.dispatching import Harness
from tests.support.stepping import advance

GREEDY = {"temperature": 0, "ignore_eos": True}


def running(requests):
    return sum(request.is_running for request in requests)


def report_cancels(harness, name, **load):
    cancelled = [each.attempt_id for _, each in harness.sent if isinstance(each, Cancel)]
    harness.sent.clear()
    harness.report(name, *(Ended(each, EndReason.CANCELLED) for each in cancelled), **load)


def test_a_lone_key_gets_every_slot_and_a_second_gets_its_share_in_one_round():
    harness = Harness("mixed-0", blocks=100_000)
    first = [harness.submit(tenant=b"a") for _ in range(300)]
    assert running(first) == 256
    harness.report("mixed-0", *map(Accepted, range(256)), num_decodes=256)

    second = [harness.submit(tenant=b"b") for _ in range(300)]
    for _ in range(2):  # The first of them, and then the rest, which came while that was freed.
        report_cancels(harness, "mixed-0", num_decodes=running(first))

    # The most that leaves the first key 1.2 times as many: 116 x 1.2 = 139.2.
    assert (running(first), running(second)) == (140, 116)
    assert first[0].is_running
    assert not first[255].is_running
    harness.dispatcher.tick()
    assert not any(isinstance(each, Cancel) for _, each in harness.sent), "they took turns"


def test_a_large_request_preempts_only_as_much_as_it_needs():
    harness = Harness("mixed-0", blocks=100)
    first = [harness.submit(160, tenant=b"a") for _ in range(8)]
    harness.report("mixed-0", *map(Accepted, range(8)), used_blocks=88, num_decodes=8)
    harness.submit(320, tenant=b"b")
    # It needs 21 blocks. 4 are free, and each victim frees 11.
    assert [request.is_running for request in first] == [True] * 6 + [False] * 2


def test_nothing_is_preempted_if_that_would_not_make_enough_room():
    harness = Harness("mixed-0", blocks=100)
    first = [harness.submit(tokens, tenant=b"a") for tokens in (1200, 16)]
    harness.report("mixed-0", Accepted(0), Accepted(1), used_blocks=76, num_decodes=2)
    assert harness.submit(800, tenant=b"b").state is RequestState.QUEUED
    assert running(first) == 2


@pytest.mark.parametrize("reason", [EndReason.PREEMPTED, EndReason.NO_CAPACITY])
def test_a_resubmitted_request_goes_first_only_within_its_own_key(reason):
    harness = Harness("mixed-0", blocks=100)
    _, victim = (harness.submit(tenant=b"a") for _ in range(2))
    harness.report("mixed-0", Accepted(0), used_blocks=100)
    harness.workers["mixed-0"].draining = True
    later, other = harness.submit(tenant=b"a"), harness.submit(tenant=b"b")
    harness.report("mixed-0", Ended(1, reason), used_blocks=100)
    assert list(harness.dispatcher.queue) == [other, victim, later]


def test_a_request_that_must_wait_holds_up_only_its_own_key_and_is_not_starved():
    harness = Harness("mixed-0", blocks=100)
    long_lived = harness.submit(5, max_tokens=1000, tenant=b"a")
    harness.report("mixed-0", Accepted(0), used_blocks=1, num_decodes=1)
    whole_pool = harness.submit(1590, tenant=b"b")
    small = harness.submit(5, tenant=b"c")
    assert (whole_pool.is_running, small.is_running) == (False, True)

    harness.dispatcher.finish(long_lived)
    harness.report("mixed-0", Accepted(1), used_blocks=1, num_decodes=1)
    report_cancels(harness, "mixed-0")
    assert (whole_pool.is_running, small.is_running) == (True, False)


def test_oversized_requests_cannot_evict_another_key_again_and_again():
    harness = Harness("mixed-0", blocks=100)
    small = [harness.submit(64, tenant=b"a") for _ in range(18)]

    def settle():
        accepted = [Accepted(each) for each in harness.workers["mixed-0"].reservations]
        harness.report(
            "mixed-0", *accepted, used_blocks=4 * running(small), num_decodes=running(small)
        )

    def evicts():
        settle()
        oversized = harness.submit(1400, tenant=b"b")
        evicted = running(small) < 18
        harness.dispatcher.cancel(oversized)
        report_cancels(
            harness, "mixed-0", used_blocks=4 * running(small), num_decodes=running(small)
        )
        return evicted

    assert [evicts(), evicts()] == [True, False]
    harness.now_s += 120
    harness.dispatcher.tick()
    assert evicts()


def test_decodes_are_not_preempted_when_it_is_the_prefill_worker_that_is_full():
    harness = Harness("prefill-0", blocks=100)
    harness.join("decode-0", blocks=1000)
    decodes = [harness.submit(tenant=b"a") for _ in range(20)]
    harness.report("prefill-0", *map(Accepted, range(20)))
    harness.report("decode-0", *map(Accepted, range(20)), *(KvReceived(i, 1) for i in range(20)))
    prefills = [harness.submit(1000, tenant=tenant) for tenant in (b"b", b"c")]
    assert (running(decodes), running(prefills)) == (20, 1)


def test_a_worker_spares_a_keys_only_sequence_even_if_it_is_the_largest():
    scheduler = Scheduler(6, 128, 8)
    for attempt_id, (tenant, tokens) in enumerate([(b"a", 16), (b"a", 16), (b"b", 64)]):
        scheduler.apply(Job(attempt_id, [5] * tokens, [], SamplingParams(9), tenant=tenant))
    advance(scheduler), advance(scheduler)
    assert next(each.attempt_id for each in scheduler.events if isinstance(each, Ended)) == 1


def test_a_worker_preempts_the_key_that_holds_the_most_blocks():
    scheduler = Scheduler(4, 64, 8)
    for attempt_id, tenant in enumerate([b"a", b"a", b"a", b"b"]):
        scheduler.apply(Job(attempt_id, [5] * 16, [], SamplingParams(9), tenant=tenant))
    advance(scheduler), advance(scheduler)
    preempted = [each.attempt_id for each in scheduler.events if isinstance(each, Ended)]
    assert preempted[0] == 2


def test_resumed_streams_cannot_lock_another_key_out_of_the_queue():
    harness = Harness(max_queued=4)
    for _ in range(8):
        harness.dispatcher.queue.check_room(b"a", is_resumed=True)
        harness.submit(tenant=b"a")
    with pytest.raises(Overloaded):
        harness.dispatcher.queue.check_room(b"a", is_resumed=True)
    harness.dispatcher.queue.check_room(b"b", is_resumed=False)


def test_the_queue_is_also_limited_in_bytes(monkeypatch):
    monkeypatch.setattr(fair_queue, "MAX_QUEUED_BYTES", 1_000_000)
    harness = Harness()
    large = harness.submit(30_000, tenant=b"a")
    with pytest.raises(Overloaded, match=r"full at 1\.0 MB"):
        harness.dispatcher.queue.check_room(b"a", is_resumed=False)
    harness.dispatcher.queue.check_room(b"b", is_resumed=False)
    harness.dispatcher.cancel(large)
    harness.dispatcher.queue.check_room(b"a", is_resumed=False)


@pytest.mark.parametrize(
    ("calls", "n", "pool_tokens"), [(48, 1, 4096), (2, 256, 1 << 20)], ids=["KV", "slots"]
)
def test_a_second_key_is_answered_while_the_first_has_everything(tiny, calls, n, pool_tokens):
    keys = CallerAccess(("greedy", "other"))
    with (
        Cluster(tiny, 0, 0, 1, callers=keys, kv_cache_tokens=pool_tokens) as cluster,
        cluster.openai("greedy") as greedy,
        Client(cluster.address, api_key="other") as other,
    ):
        messages = [{"role": "user", "content": "hello " * 40}]
        options = {"n": n, "stream": True, "extra_body": {"ignore_eos": True}}
        streams = [
            greedy.chat.completions.create(model="", messages=messages, **options)
            for _ in range(calls)
        ]
        eventually(lambda: cluster.dispatcher.queue)
        reply = other.generate([5, 6, 7], max_tokens=8, **GREEDY)
        unfinished = len(cluster.dispatcher.queue) + len(cluster.dispatcher.active)
        for stream in streams:
            stream.close()
    assert reply.token_ids == tiny.greedy([5, 6, 7], 8)
    assert unfinished == calls * n, "the second key waited for a reply of the first to end"
