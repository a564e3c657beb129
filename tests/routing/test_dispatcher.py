"""The router's decisions, driven by hand with no network and a fake clock."""

import pytest

from phasesplit import Overloaded, Unavailable
from phasesplit.core.events import Accepted, Cancel, Ended, EndReason, KvReceived, Release
from router.scheduling.dispatcher import UNSERVABLE_TIMEOUT_S
from router.scheduling.request import RequestState
from tests.support.dispatching import Harness, route, token


def test_prefill_goes_by_pending_tokens_and_decode_by_kv_in_use():
    harness = Harness("prefill-0", "prefill-1", "decode-0", "decode-1")
    harness.report("decode-0", used_blocks=30)
    assert [route(harness.submit(tokens)) for tokens in (400, 100, 100, 100, 200, 10)] == [
        ("prefill-0", "decode-1"),
        ("prefill-1", "decode-1"),
        ("prefill-1", "decode-0"),
        ("prefill-1", "decode-1"),
        ("prefill-1", "decode-0"),
        ("prefill-0", "decode-1"),
    ]


def test_mixed_workers_take_turns_and_keep_their_own_requests():
    harness = Harness("mixed-0", "mixed-1")
    harness.report("mixed-1", used_blocks=30)
    assert [route(harness.submit()) for _ in range(2)] == [("mixed-0",) * 2, ("mixed-1",) * 2]
    assert [(job.prefill_only, job.kv_source) for _, job in harness.sent] == [(False, "")] * 2


def test_the_path_of_a_request_and_its_timings():
    harness = Harness("prefill-0")
    request = harness.submit(max_tokens=2)
    harness.now_s = 1
    harness.join("decode-0")
    assert [(name, job.prefill_only) for name, job in harness.sent] == [("prefill-0", True)]
    harness.report("prefill-0", Accepted(0))
    assert (harness.sent[-1][0], harness.sent[-1][1].kv_source) == ("decode-0", "prefill-0:1")
    harness.report("prefill-0", token(0, 0, 41), after_s=2)
    harness.report("decode-0", Accepted(0), KvReceived(0, 99), token(0, 0, 41), after_s=4)
    assert harness.sent[-1] == ("prefill-0", Release(0))
    harness.report("decode-0", token(0, 1, 42, "length"), after_s=8)
    assert [each.token_id for each in request.tokens] == [41, 42]
    assert request.time_in_state_s == {
        RequestState.QUEUED: 1,
        RequestState.PREFILLING: 2,
        RequestState.TRANSFERRING: 4,
        RequestState.DECODING: 8,
    }


def test_a_refusal_cancels_the_other_half_and_costs_the_request_nothing():
    harness = Harness("prefill-0", "decode-0")
    request = harness.submit()
    harness.report("prefill-0", Accepted(0), token(0, 0, 41))
    harness.report("decode-0", Ended(0, EndReason.NO_CAPACITY), used_blocks=100)
    assert (harness.sent[-1], list(harness.dispatcher.queue)) == (
        ("prefill-0", Cancel(0)),
        [request],
    )
    harness.report("decode-0", token(0, 1, 66))  # From an attempt that is over.
    assert harness.sent[-1][1].generated_ids == [41]
    assert (len(request.tokens), request.recoveries, request.crashes) == (1, 0, 0)


def test_losing_the_prefill_worker_after_the_hand_off_changes_nothing():
    harness = Harness("prefill-0", "decode-0")
    request = harness.submit()
    harness.report("prefill-0", Accepted(0))
    harness.report("decode-0", Accepted(0), KvReceived(0, 99))
    harness.dispatcher.worker_left("prefill-0")
    assert (request.state, request.recoveries) == (RequestState.DECODING, 0)


def test_the_queue_is_bounded_and_a_request_whose_turn_has_come_is_not_overtaken():
    harness = Harness("mixed-0", blocks=10, max_queued=2)
    harness.report("mixed-0", used_blocks=5)
    large, smaller = harness.submit(81), harness.submit(80)
    with pytest.raises(Overloaded, match="full at 2"):
        harness.dispatcher.queue.check_room(b"", is_resumed=False)
    assert not harness.sent
    harness.report("mixed-0", used_blocks=0)
    assert (large.attempt.id, smaller.attempt) == (0, None)


def test_each_outage_gets_the_whole_wait():
    harness = Harness()
    request = harness.submit()
    harness.dispatcher.tick()
    harness.join("mixed-0")
    harness.now_s = 2 * UNSERVABLE_TIMEOUT_S
    harness.dispatcher.worker_left("mixed-0")
    harness.dispatcher.tick()
    assert request.error is None


def test_a_request_with_no_worker_large_enough_lets_others_pass_and_fails_in_the_end():
    harness = Harness("mixed-0", blocks=2)
    large, small = harness.submit(100), harness.submit(1)
    assert small.attempt
    for harness.now_s in (0, UNSERVABLE_TIMEOUT_S - 1, UNSERVABLE_TIMEOUT_S):
        assert large.error is None
        harness.dispatcher.tick()
    assert isinstance(large.error, Unavailable)
    assert not harness.dispatcher.queue
