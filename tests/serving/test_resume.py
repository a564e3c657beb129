"""Callers that lose the router, or stop reading."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from phasesplit import AsyncClient, Client, Overloaded, Timeout, Unavailable
from phasesplit.client.requests import build_request
from phasesplit.rpc import channels
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import Cluster, FixedSplit, eventually, run
from tests.support.models.checkpoints import EOS, random_prompt
from tests.support.processes import Server
from tests.support.recovery import LETTERS, PENALTIES, PROMPT, assert_same

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "ignore_eos": True}


def resumed(address, options, generated_ids):
    request = build_request(PROMPT, options)
    with grpc.insecure_channel(address) as channel:
        call = InferenceStub(channel).Generate(request)
        request.resume.started.CopyFrom(next(call).started)
        call.cancel()
        request.resume.generated_ids.extend(generated_ids)
        _, *chunks, last = InferenceStub(channel).Generate(request)
    return [each.chunk for each in chunks], last.finished


@pytest.mark.parametrize("kind", ["split characters", "stop string", "grammar"])
def test_a_reply_resumed_after_any_token_is_the_same(server, kind):
    options = {"seed": 2, "max_tokens": 25, **PENALTIES}
    if kind == "stop string":
        options["logit_bias"] = LETTERS
        options["stop"] = server.client.generate(PROMPT, **options).text[20:28]
    elif kind == "grammar":
        options["regex"] = "[é€]{4}[0-9]{3}"
    whole = server.client.generate(PROMPT, **options)
    ids, texts = whole.token_ids, []

    for cut in range(len(ids) + 1):
        chunks, finished = resumed(server.address, options, ids[:cut])
        assert [token for chunk in chunks for token in chunk.token_ids] == ids[cut:]
        assert finished.finish_reason == whole.finish_reason
        assert finished.usage.completion_tokens == len(ids)
        texts.append("".join(chunk.text for chunk in chunks))
        # Where a chunk ended, the text before it and the text of a resumption make the whole.
        sent = [(cut + len(chunk.token_ids), chunk.text) for chunk in chunks[:1]]
        for end, text in sent:
            rest, _ = resumed(server.address, options, ids[:end])
            assert texts[-1] == text + "".join(chunk.text for chunk in rest)
    assert (texts[0], texts[-1]) == (whole.text, "")


@pytest.mark.parametrize("ids", [[-1], [320], [5] * 4, [EOS, 5]])
def test_generated_ids_are_checked(server, ids):
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*generated_ids"):
        resumed(server.address, {"max_tokens": 3}, ids)


def test_both_clients_resume_when_the_router_is_killed_and_comes_back(tiny):
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 1, **PENALTIES}

    async def ask_async(address):
        async with AsyncClient(address, resume_for=200) as client:
            stream = client.stream(PROMPT, **options)
            async for _ in stream:
                has_begun.set()
            return stream.reply

    has_begun = threading.Event()
    with FixedSplit(tiny) as cluster, ThreadPoolExecutor() as pool:
        pools = [f"--{name[:-2]}={each.address}" for name, each in cluster.specs.items()]
        gate = cluster.gates["decode-0"]
        with Server("router", tiny, "--port", 0, *pools) as first:
            client, port = Client(first.address, resume_for=200), first.address.split(":")[1]
            gate.close()
            stream = client.stream(PROMPT, **options)
            next(stream)
            waiting = pool.submit(run, ask_async(first.address))
            eventually(has_begun.is_set)
            first.process.send_signal(signal.SIGKILL)
        gate.open()
        begun_in_the_outage = pool.submit(client.generate, PROMPT, **options)
        with Server("router", tiny, "--port", port, "--http-port", 0, *pools), client:
            list(stream)
            for reply in (stream.reply, waiting.result(), begun_in_the_outage.result()):
                assert_same(reply, client.generate(PROMPT, seed=reply.seed, **options))
    assert stream.reply.route.recoveries == 1


@pytest.mark.parametrize(
    ("resume_for", "timeout", "error"),
    [(0, None, Unavailable), (1, None, Unavailable), (200, 2, Timeout)],
)
def test_a_client_does_not_wait_for_ever(tiny, resume_for, timeout, error):
    with FixedSplit(tiny) as cluster, Client(cluster.address, resume_for=resume_for) as client:
        client.generate([5], max_tokens=2)
        cluster.gates["decode-0"].close()
        stream = client.stream([5], max_tokens=9, timeout=timeout, **GREEDY)
        next(stream)
        cluster.stop("router")
        with pytest.raises(error):
            list(stream)


def test_a_resumed_stream_waits_out_a_full_queue_where_a_new_one_is_refused(tiny, monkeypatch):
    refusals = []

    def refuse(tenant, is_resumed):
        refusals.append(1)
        raise Overloaded("full")

    with FixedSplit(tiny) as cluster, ThreadPoolExecutor() as pool:
        cluster.gates["decode-0"].close()
        stream = cluster.client.stream([5], max_tokens=9, **GREEDY)
        next(stream)
        cluster.stop("router")
        cluster.start_router()
        cluster.gates["decode-0"].open()
        with monkeypatch.context() as patch:
            patch.setattr(cluster.dispatcher.queue, "check_room", refuse)
            reading = pool.submit(list, stream)
            eventually(lambda: len(refusals) > 1)
            with pytest.raises(Overloaded):
                cluster.client.generate([5])
        reading.result()
    assert stream.reply.token_ids == tiny.greedy([5], 9)


def test_a_stream_keeps_its_length_when_a_smaller_worker_rejoins_first(tiny):
    with FixedSplit(tiny, kv_cache_tokens=128) as cluster, ThreadPoolExecutor() as pool:
        cluster.gates["decode-0"].close()
        stream = cluster.client.stream([5], **GREEDY)
        next(stream)
        cluster.add_worker("decode-1", kv_cache_tokens=64)
        cluster.stop("router")
        del cluster.specs["decode-0"]
        cluster.gates["decode-0"].open()
        cluster.start_router()
        reading = pool.submit(list, stream)
        eventually(lambda: cluster.dispatcher.queue or reading.done())
        cluster.point("decode-0", cluster.workers["decode-0"].port)
        reading.result()
    assert stream.reply.token_ids == tiny.greedy([5], 127)


def test_a_stream_is_not_resumed_on_another_model(server, tiny):
    request = build_request(PROMPT, {"max_tokens": 3})
    with grpc.insecure_channel(server.address) as channel:
        request.resume.started.CopyFrom(next(InferenceStub(channel).Generate(request)).started)
    with (
        Cluster(tiny, 0, 0, 1, max_model_len=100) as other,
        grpc.insecure_channel(other.address) as channel,
        pytest.raises(grpc.RpcError, match="began on another model"),
    ):
        list(InferenceStub(channel).Generate(request))


def test_a_long_reply_under_a_costly_grammar_resumes_and_harms_no_other(server):
    a_and_b = dict.fromkeys((3 + ord("a"), 3 + ord("b")), 100)
    options = {"regex": "[ab]*a[ab]{600}c", "seed": 1, "logit_bias": a_and_b, "temperature": 20}
    whole = server.client.generate(PROMPT, max_tokens=822, **options).token_ids

    chunks, _ = resumed(server.address, options | {"max_tokens": 822}, whole[:817])

    assert [token for chunk in chunks for token in chunk.token_ids] == whole[817:] != []
    assert server.client.generate(PROMPT, max_tokens=5, **options).token_ids == whole[:5]


def test_calls_that_race_a_routers_orderly_stop_are_served_by_the_next(tiny):
    def ask_until_over():
        while not is_over:
            replies.append(cluster.client.generate([5], max_tokens=1, **GREEDY).token_ids)

    is_over, replies = False, []
    with Cluster(tiny, 0, 0, 1) as cluster, ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(ask_until_over) for _ in range(8)]
        try:
            for _ in range(4):
                replies.clear()
                eventually(lambda: len(replies) > 50)
                cluster.stop("router")
                cluster.start_router()
        finally:
            is_over = True
        assert [caller.exception() for caller in callers] == [None] * 8


def test_a_stream_that_is_silent_for_many_keepalive_periods_stays_up(tiny, monkeypatch):
    brisk = {"grpc.keepalive_time_ms": 1200, "grpc.keepalive_timeout_ms": 5000}
    options = [(name, brisk.get(name, value)) for name, value in channels.CHANNEL_OPTIONS]
    monkeypatch.setattr("phasesplit.client.connection.CHANNEL_OPTIONS", options)
    with FixedSplit(tiny) as cluster, Client(cluster.address, resume_for=0) as client:
        cluster.gates["decode-0"].close()
        stream = client.stream([5], max_tokens=9, **GREEDY)
        next(stream)
        time.sleep(8)
        cluster.gates["decode-0"].open()
        list(stream)
    assert stream.reply.route.recoveries == 0


def test_a_caller_who_stops_reading_holds_no_block_and_no_other_stream(server, tiny):
    body = {"prompt": [5], "max_tokens": 2000, "n": 4, "logprobs": 20, "stream": True}
    with server.openai() as openai:
        options = {"model": str(tiny), "extra_body": {"ignore_eos": True}, **body}
        with openai.completions.create(**options) as unread:
            prompt = random_prompt(30)
            beside = server.client.generate(prompt, max_tokens=9, **GREEDY)
            eventually(server.is_idle, timeout_s=120)
            tokens = sum(len(chunk.choices[0].logprobs.tokens) for chunk in unread)
    assert (beside.token_ids, tokens) == (tiny.greedy(prompt, 9), 8000)
