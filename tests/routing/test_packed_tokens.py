"""Tokens that cross a worker's link packed have the same effect as events."""

from phasesplit.core.events import Accepted, Ended, EndReason, Report, WorkerLoad
from phasesplit.core.sampling import TokenLogprob
from phasesplit.rpc.worker_messages import decode_packed_tokens, decode_report, encode_report
from router.scheduling.crashes import CRASH_RESET_TOKENS
from tests.support.dispatching import COST_MODEL, Harness, token


def over_the_link(*events):
    message = encode_report(Report(events, WorkerLoad(), COST_MODEL))
    return decode_report(message), list(decode_packed_tokens(message))


def test_only_plain_tokens_are_packed_and_each_attempt_keeps_its_order():
    with_logprob = token(3, 4, 13, logprob=TokenLogprob(13, -1.0, {13: -1.0}))
    unpacked = [
        *(Accepted(1), token(1, 5, 10)),
        token(2, 0, 11),
        *(with_logprob, token(3, 5, 14)),
        *(token(2**62, 8, 16, "length"), Ended(2**62, EndReason.FINISHED)),
    ]
    report, packed = over_the_link(*unpacked[:5], token(2**62, 7, 15), *unpacked[5:])
    assert (list(report.events), packed) == (unpacked, [(2**62, 7, 15)])


def test_packed_tokens_are_added_once_in_order_and_count_toward_the_share():
    harness, seen = Harness("mixed-0"), []
    request = harness.submit(prompt=10, max_tokens=100)
    request.crashes, request.on_change = 1, lambda: seen.append(request.tokens[-1].token_id)
    harness.report("mixed-0", Accepted(0), token(0, 0, 100))
    for position in range(1, count := CRASH_RESET_TOKENS + 5):
        stale, early, unknown = token(0, position - 1, 7), token(0, position + 2, 7), token(9, 1, 7)
        report = over_the_link(unknown, early, token(0, position, 100 + position), stale)
        harness.dispatcher.worker_reported("mixed-0", *report)
    assert seen == list(range(100, 100 + count))
    assert (request.crashes, harness.dispatcher.running_shares.tokens[b""]) == (0, 10 + count)
