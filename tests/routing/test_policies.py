"""Where each policy sends a request. Steps take 10 ms, plus 1 ms a prompt token or stream."""

import pytest

from phasesplit import Overloaded, Timeout
from phasesplit.core.events import Accepted, Ended, EndReason, KvReceived
from phasesplit.core.step_cost import StepCostModel
from router.scheduling.worker_state import Role
from tests.support.dispatching import COST_MODEL, Harness, route, token

PAIR = ("prefill-0", "decode-0")
HISTORY = list(range(1600))


def harness_for(policy, *names, **options):
    return Harness(*names, policy=policy, blocks=10_000, **options)


def placed(request):
    return (*route(request), request.attempt.placement.reason)


def test_splitwise_joins_the_shortest_queue_on_both_sides_and_caps_prompt_batches():
    harness = harness_for("splitwise", "prefill-0", "prefill-1", "decode-0", "decode-1")
    harness.report("prefill-0", waiting=500)
    harness.report("decode-0", num_decodes=2, used_blocks=9000)
    harness.report("decode-1", num_decodes=3)
    assert [route(harness.submit(tokens)) for tokens in (600, 10, 10)] == [
        ("prefill-1", "decode-0"),
        ("prefill-0", "decode-0"),
        ("prefill-0", "decode-1"),
    ]
    assert {limits.prefill_tokens for limits in harness.limits.values()} == {2048}


def test_splitwise_borrows_past_the_threshold_and_gives_back_when_that_work_drains():
    harness = harness_for("splitwise", *PAIR, "decode-1")
    harness.report("prefill-0", waiting=8000)
    waiting = [harness.submit(tokens) for tokens in (92, 100)]
    assert not harness.dispatcher.active
    waiting.append(harness.submit(100))  # That makes 8,292 tokens, so one prompt overflows.
    borrowing, *others = waiting
    assert placed(borrowing) == ("decode-0", "decode-0", "prefill_behind")
    waiting.append(harness.submit(100))
    assert harness.workers["decode-0"].borrowed_for
    harness.report("prefill-0")
    assert placed(waiting[-1]) == ("prefill-0", "decode-1", "split")
    for request in (borrowing, *(each for each in others if route(each)[0] == "decode-0")):
        harness.report("decode-0", Accepted(request.attempt.id), token(request.attempt.id, 0, 9))
    assert not harness.workers["decode-0"].borrowed_for


def test_splitwise_borrows_a_prefill_worker_when_decode_memory_is_full():
    harness = harness_for("splitwise", *PAIR)
    harness.report("decode-0", used_blocks=10_000)
    assert placed(harness.submit()) == ("prefill-0", "prefill-0", "decode_behind")
    harness.report("decode-0")
    assert placed(harness.submit()) == (*PAIR, "split")


def test_splitwise_moves_a_worker_that_stays_borrowed_but_never_the_last():
    harness = harness_for("splitwise", *PAIR, "decode-1")
    harness.report("prefill-0", waiting=9000)
    assert [route(harness.submit(8000))[0] for _ in range(2)] == ["decode-0", "decode-1"]
    counts = []
    for harness.now_s in range(1, 100):
        harness.dispatcher.tick()
        counts.append(len(harness.dispatcher.cluster.prefill_pool))
    assert (counts[9], counts[29], counts[-1]) == (1, 2, 2)


def test_the_default_objective_follows_the_slowest_workers_warm_up():
    harness = harness_for("adaptive", "prefill-0", slo=(0, 0))
    harness.join("decode-0", COST_MODEL._replace(step_s=0.02))
    ttft_s, gap_s = harness.dispatcher.cluster.slo
    assert (ttft_s, gap_s) == pytest.approx((3 * (0.02 + 1.024), 5 * 0.021))
    assert {limits.itl_s for limits in harness.limits.values()} == {gap_s}


def test_adaptive_splits_on_an_idle_cluster_even_a_prompt_that_must_miss():
    harness = harness_for("adaptive", "prefill-0")
    harness.join("decode-0", COST_MODEL._replace(prefill_token_s=1e-5))
    assert placed(harness.submit(50_000)) == (*PAIR, "split")


def test_adaptive_ranks_unequal_workers_by_seconds_and_not_by_tokens():
    harness = harness_for("adaptive", *PAIR, slo=(100, 1))
    harness.join("prefill-fast", COST_MODEL._replace(prefill_token_s=1e-4))
    harness.join("decode-slow", COST_MODEL._replace(step_s=0.05))
    harness.report("prefill-fast", waiting=3000)
    harness.report("decode-0", num_decodes=10)
    assert route(harness.submit(1000)) == ("prefill-fast", "decode-0")


def test_adaptive_avoids_a_link_that_it_has_measured_as_slow():
    harness = harness_for("adaptive", *PAIR)
    for attempt_id in range(10):
        request = harness.submit(100)
        harness.report("prefill-0", Accepted(attempt_id), token(attempt_id, 0, 9))
        harness.report("decode-0", Accepted(attempt_id), KvReceived(attempt_id, 1), after_s=1)
        harness.dispatcher.cancel(request)
    harness.report("decode-0", num_decodes=1)
    staying = harness.submit(100)
    assert placed(staying) == ("prefill-0", "prefill-0", "decode_behind")
    harness.report("prefill-0", Accepted(staying.attempt.id))
    harness.join("decode-1")
    harness.report("decode-1", num_decodes=30)
    assert route(harness.submit(100)) == ("prefill-0", "decode-1")


@pytest.mark.parametrize(
    ("uncached_tokens", "expected"),
    [(30, ("decode-1", "decode-1", "history")), (3000, ("prefill-0", "decode-1", "split"))],
)
def test_a_follow_up_goes_to_its_history_and_is_prefilled_there_if_small(uncached_tokens, expected):
    harness = harness_for("adaptive", *PAIR, "decode-1")
    harness.report("prefill-0", holds=HISTORY[:1500])
    harness.report("decode-1", holds=HISTORY, num_decodes=20)
    assert placed(harness.submit(HISTORY + [1] * uncached_tokens)) == expected


@pytest.mark.parametrize(("on_prefill", "doubtful"), [(HISTORY, 1), ([], 8)])
def test_a_system_prompt_is_no_history(on_prefill, doubtful):
    harness = harness_for("adaptive", *PAIR, "prefill-1", "decode-1", slo=(100, 0.1))
    harness.report("prefill-0", holds=on_prefill)
    harness.report("decode-1", holds=HISTORY, num_decodes=20)
    # The first to part from it cannot be told from follow-ups.
    requests = [harness.submit(HISTORY + [index] * 40, max_tokens=100) for index in range(12)]
    assert {placed(request)[1:] for request in requests[doubtful:]} == {("decode-0", "split")}


def test_the_choices_of_a_follow_up_stay_together():
    harness = harness_for("adaptive", *PAIR, "decode-1")
    harness.report("decode-1", holds=HISTORY)
    assert {placed(harness.submit(HISTORY + [1] * 40))[2] for _ in range(12)} == {"history"}


def test_a_follow_up_finds_its_worker_after_a_reply_that_filled_no_block():
    harness = harness_for("adaptive", *PAIR, "decode-1")
    harness.report("prefill-0", holds=HISTORY)
    harness.report("decode-1", holds=HISTORY, num_decodes=20)
    assert route(harness.submit(HISTORY + [1] * 40, max_tokens=100)) == ("prefill-0", "decode-1")


def test_the_decode_worker_keeps_a_conversation_whose_replies_are_long():
    harness = harness_for("adaptive", *PAIR)
    requests = [harness.submit([index] * 50, max_tokens=100) for index in range(4)]
    assert {request.attempt.placement.redundant_copy_on.name for request in requests} == {
        "prefill-0"
    }


@pytest.mark.parametrize("policy", ["splitwise", "adaptive"])
def test_the_order_of_joining_changes_no_role(policy):
    harness = harness_for(policy, "decode-0", "decode-1")
    for harness.now_s in range(100, 200):
        harness.dispatcher.tick()
    assert harness.dispatcher.rebalancer.role_changes == 0


def test_many_requests_that_leave_unanswered_do_not_spoil_the_forecast():
    harness = harness_for("adaptive")
    for _ in range(8000):
        harness.dispatcher.cancel(harness.submit())
    for name in PAIR:
        harness.join(name)
    assert placed(harness.submit()) == (*PAIR, "split")


def test_the_latency_of_small_transfers_does_not_keep_a_long_prompt_from_moving():
    harness = harness_for("adaptive", *PAIR)
    for _ in range(50):
        harness.workers["decode-0"].record_fetch(tokens=8, waited_s=0.01)
    harness.report("decode-0", num_decodes=1)
    assert placed(harness.submit(4000)) == (*PAIR, "split")


def test_decode_helps_when_prefill_is_behind_and_not_before():
    harness = harness_for("adaptive", *PAIR)
    harness.report("prefill-0", waiting=200)
    assert placed(harness.submit(100)) == (*PAIR, "split")
    harness.report("prefill-0", waiting=2000)
    assert placed(harness.submit(100)) == ("decode-0", "decode-0", "prefill_behind")


def test_a_request_stays_where_it_was_prefilled_when_decode_is_behind():
    harness = harness_for("adaptive", *PAIR)
    harness.report("decode-0", num_decodes=80)
    assert placed(harness.submit()) == (*PAIR, "split")
    harness.report("decode-0", num_decodes=95)
    assert placed(harness.submit()) == ("prefill-0", "prefill-0", "decode_behind")


@pytest.mark.parametrize(
    ("itl_s", "num_decodes", "reason"),
    [(0.035, 18, "split"), (0.035, 22, "decode_behind"), (0.1, 60, "decode_behind")],
)
def test_at_a_tight_itl_target_rare_slow_steps_send_no_stream_to_a_prefill_worker(
    itl_s, num_decodes, reason
):
    """The steps are predicted to take 29, 33 and 71 ms, and the slowest 1.8 times as long."""
    harness = Harness("prefill-0", policy="adaptive", blocks=10_000, slo=(2, itl_s))
    harness.join("decode-0", COST_MODEL._replace(tail_factor=1.8))
    harness.report("decode-0", num_decodes=num_decodes)
    assert placed(harness.submit())[-1] == reason


@pytest.mark.parametrize("policy", ["splitwise", "adaptive"])
def test_a_request_too_long_for_the_decode_pool_runs_on_a_prefill_worker(policy):
    harness = Harness("decode-0", policy=policy, blocks=4)
    harness.join("prefill-0", blocks=100)
    assert route(harness.submit(30, max_tokens=500)) == ("prefill-0", "prefill-0")


@pytest.mark.parametrize("policy", ["static", "splitwise", "adaptive"])
def test_a_broken_link_leaves_both_phases_to_one_worker(policy):
    harness = harness_for(policy, *PAIR)
    request = harness.submit()
    harness.report("prefill-0", Accepted(0))
    harness.report("decode-0", Ended(0, EndReason.TRANSFER_FAILED))
    assert placed(request) == ("decode-0", "decode-0", "no_link")
    assert harness.workers["decode-0"].role is Role.DECODE


def test_a_resubmitted_request_does_not_count_its_own_work_as_cached():
    harness = harness_for("adaptive", "mixed-0")
    request = harness.submit(HISTORY)
    harness.report("mixed-0", Ended(0, EndReason.PREEMPTED), holds=HISTORY[:800])
    harness.report("mixed-0", token(1, 0, 9, cached_tokens=800))
    assert (len(request.tokens), request.cached_tokens) == (1, 0)


def test_a_tenant_that_fills_the_queue_leaves_room_for_another():
    harness = Harness(max_queued=4)
    queue = harness.dispatcher.queue
    for tenant, count in ((b"heavy", 4), (b"light", 2)):
        for _ in range(count):
            queue.check_room(tenant, is_resumed=False)
            harness.submit(tenant=tenant)
        with pytest.raises(Overloaded):
            queue.check_room(tenant, is_resumed=False)


def test_a_deadline_counts_the_prompts_ahead_but_not_those_that_it_would_pass():
    harness = harness_for("static", *PAIR)
    for _ in range(10):
        harness.submit(1000)
    harness.dispatcher.check_deadline(harness.request(10), left_s=1, has_stop_strings=True)
    harness.dispatcher.check_deadline(harness.request(1000, tenant=b"other"), 1, True)
    with pytest.raises(Timeout, match="about 11 s and its timeout leaves 5 s"):
        harness.dispatcher.check_deadline(harness.request(1000), 5, True)
    for worker in harness.dispatcher.cluster.workers.values():
        worker.borrowable_cores_ratio = 7  # With its idle neighbours' cores, it could be in time.
    harness.dispatcher.check_deadline(harness.request(1000), 5, True)


def test_a_deadline_is_not_refused_for_a_slow_spell_or_for_copies_of_one_prompt():
    harness = harness_for("static", *PAIR)
    harness.report("prefill-0", used_blocks=10_000)
    for index in range(20):
        harness.submit([*HISTORY, index])
    for worker in harness.workers.values():
        worker.cost_model = StepCostModel(*(100 * coefficient_s for coefficient_s in COST_MODEL))
    harness.dispatcher.check_deadline(harness.request(HISTORY, 10), 2, has_stop_strings=False)
    with pytest.raises(Timeout, match=r"about 1\.7 s"):
        harness.dispatcher.check_deadline(harness.request(HISTORY, 10), 1, has_stop_strings=False)
