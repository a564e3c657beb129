"""`--frontends`, with the scheduler, two front ends and the workers in this process."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from phasesplit import Client, Overloaded, Timeout, Unavailable
from phasesplit.core.errors import StartupError
from phasesplit.rpc.channels import check_port_free
from phasesplit.rpc.credentials import CallerAccess
from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit.v1.admin_pb2_grpc import AdminStub
from router import limits
from router.link.framing import socket_in
from router.link.server import SchedulerServer
from router.scheduling.request import RequestState
from router.settings import Ports, RouterSettings
from router.shared_ports import PortReservation
from tests.isolation.test_slow_callers import PROMPT as READER_PROMPT
from tests.isolation.test_slow_callers import Reader
from tests.support.cluster import eventually
from tests.support.front_ends import FrontEndCluster
from tests.support.models.checkpoints import random_prompt
from tests.support.models.vision import file_of, picture, write_idefics
from tests.support.recovery import LETTERS, PENALTIES, PROMPT

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def _shared(tiny):
    with FrontEndCluster(tiny, policy="static", step_tokens=32) as cluster:
        yield cluster


@pytest.fixture
def cluster(_shared):
    yield _shared
    for gate in _shared.gates.values():
        gate.open()
    eventually(_shared.is_idle)


def metric(cluster, name, key="", **labels):
    families = text_string_to_metric_families(cluster.http("/metrics", key=key)[2])
    samples = (sample for family in families for sample in family.samples)
    wanted = (each for each in samples if each.name == f"phasesplit_{name}")
    return sum(each.value for each in wanted if labels.items() <= each.labels.items())


def restart_scheduler(cluster):
    cluster.stop("router")
    eventually(lambda: cluster.http("/ready")[0] == 503)
    cluster.start_router()


def test_a_reply_has_its_tokens_route_timing_and_cache_hits(cluster, tiny):
    prompt = random_prompt(40, seed=1)
    first, again = (cluster.client.generate(prompt, max_tokens=40, **GREEDY) for _ in range(2))
    assert first.token_ids == again.token_ids == tiny.greedy(prompt, 40)
    assert (first.route.prefill_worker, first.route.decode_worker) == ("prefill-0", "decode-0")
    assert first.route.kv_bytes > again.route.kv_bytes > 0
    assert min(first.timing.prefill_s, first.timing.decode_s) > 0
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "logit_bias": dict.fromkeys(range(200, 312), 5), **PENALTIES},
        {"prompt": [PROMPT * 2, [5, 6]], "n": 2, "logprobs": 2},
        {"echo": True, "logprobs": 1},
        {"logit_bias": LETTERS, "stop": ["a", "e"], "min_tokens": 18},
    ],
    ids=["choices", "prompts", "echo", "stop"],
)
def test_options_give_the_same_reply_as_in_one_process(cluster, server, options):
    body = {"prompt": PROMPT, "max_tokens": 40, "seed": 3} | options
    own, single = (json.loads(each.http("/v1/completions", body)[2]) for each in (cluster, server))
    assert own["choices"] == single["choices"]
    assert own["usage"]["completion_tokens"] == single["usage"]["completion_tokens"]


def test_images_and_grammars_reach_the_workers(tmp_path):
    model, image = write_idefics(tmp_path), picture()
    with FrontEndCluster(model, 0, 0, 1) as cluster:
        messages = [{"role": "user", "content": [file_of(image), "what"]}]
        reply = cluster.client.chat(messages, max_tokens=6, **GREEDY)
        assert reply.token_ids == model.greedy(model.inputs(image, "what"), 6)[0]
        assert re.fullmatch("[a-c]{20}", cluster.client.chat(messages, regex="[a-c]{20}").text)


def test_metrics_and_the_live_page_count_the_calls_of_every_front_end(cluster):
    eventually(lambda: not any(each.scheduler.call_metrics.recent for each in cluster.front_ends))
    tokens, calls = metric(cluster, "output_tokens_total"), metric(cluster, "requests_total")
    # Each call is a new connection, so all 24 reach one front end once in 8 million runs.
    body = {"prompt": [5], "max_tokens": 3, "ignore_eos": True}
    ids = {cluster.http("/v1/completions", body)[1]["X-Request-Id"] for _ in range(24)}
    eventually(lambda: metric(cluster, "requests_total") == calls + 24)
    assert metric(cluster, "output_tokens_total") == tokens + 24 * 3
    assert {entry["id"] for entry in json.loads(cluster.http("/live")[2])["recent"][:24]} == ids
    assert metric(cluster, "frontend_cpu_seconds_total", frontend="frontend-1") > 0


def test_the_queue_limit_and_deadlines_hold_across_front_ends(tiny):
    keys = CallerAccess(("a", "b"))
    with (
        FrontEndCluster(tiny, 0, 0, 1, max_queued=4, callers=keys) as cluster,
        ThreadPoolExecutor(5) as pool,
    ):
        with pytest.raises(Timeout, match="refused"):
            cluster.client.generate([5], max_tokens=2000, ignore_eos=True, timeout=0.1)
        cluster.stop("mixed-0")
        eventually(lambda: not cluster.dispatcher.cluster.workers)
        body = {"prompt": [5], "max_tokens": 2}
        waiting = [pool.submit(cluster.http, "/v1/completions", body, "a") for _ in range(4)]
        eventually(lambda: len(cluster.dispatcher.queue) == 4)
        assert {cluster.http("/v1/completions", body, "a")[0] for _ in range(12)} == {429}
        with pytest.raises(Overloaded):
            cluster.client.generate([5])
        assert cluster.http("/v1/completions", body, "wrong")[0] == 401
        waiting.append(pool.submit(cluster.http, "/v1/completions", body, "b"))
        eventually(lambda: len(cluster.dispatcher.queue) == 5)
        cluster.add_worker("mixed-0")
        assert [each.result()[0] for each in waiting] == [200] * 5


def test_the_admin_api_reaches_the_scheduler(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        with pytest.raises(grpc.RpcError, match="No other worker could take over from decode-0"):
            AdminStub(channel).Drain(DrainRequest(worker="decode-0"))
        with pytest.raises(grpc.RpcError, match="does not manage its workers"):
            AdminStub(channel).Scale(PoolSizes(decode=2))


@pytest.mark.parametrize("loses_scheduler", [False, True])
def test_an_unread_reply_is_paused_and_then_goes_on(cluster, tiny, monkeypatch, loses_scheduler):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 20)
    monkeypatch.setattr(limits, "MIN_UNREAD_TOKENS", 20)
    reader = Reader(cluster, max_tokens=200)
    eventually(lambda: reader.request.state is RequestState.PAUSED)
    if loses_scheduler:
        restart_scheduler(cluster)
        eventually(lambda: cluster.dispatcher.attempts and not cluster.dispatcher.active)
    reader.wait(read=True)
    assert reader.token_ids == tiny.greedy(READER_PROMPT, 200)


def test_a_grpc_stream_outlives_the_scheduler_and_new_calls_are_refused_meanwhile(cluster, tiny):
    cluster.client.generate(PROMPT, max_tokens=1)
    cluster.gates["decode-0"].close()
    with Client(cluster.address, resume_for=0) as client:
        stream = client.stream(PROMPT, max_tokens=30, **GREEDY)
        next(stream)
        cluster.stop("router")
        eventually(lambda: "scheduler is restarting" in cluster.http("/ready")[2])
        status, headers, _ = cluster.http("/v1/completions", {"prompt": [5]})
        assert (status, headers["Retry-After"]) == (503, "1")
        with pytest.raises(Unavailable, match="restarting"):
            client.status()
        cluster.start_router()
        cluster.gates["decode-0"].open()
        list(stream)
    assert stream.reply.token_ids == tiny.greedy(PROMPT, 30)
    assert (stream.reply.usage.cached_tokens, stream.reply.route.recoveries) == (48, 1)
    eventually(lambda: not any(each.scheduler.unready_reason for each in cluster.front_ends))


def test_a_stream_ends_with_an_error_if_no_scheduler_comes_back(cluster, monkeypatch):
    monkeypatch.setattr("router.link.client.UNSERVABLE_TIMEOUT_S", 0.1)
    cluster.gates["decode-0"].close()
    stream = cluster.client.stream(PROMPT, max_tokens=30, **GREEDY)
    next(stream)
    cluster.stop("router")
    with pytest.raises(Unavailable, match="No scheduler"):
        list(stream)
    cluster.start_router()
    eventually(lambda: not any(each.scheduler.unready_reason for each in cluster.front_ends))


def test_shared_ports_are_refused_to_another_server_even_before_anything_listens(cluster):
    reservation = PortReservation("127.0.0.1", Ports(0, 0))
    for ports in (reservation.ports, cluster.router.ports):
        for port in ports:
            with pytest.raises(StartupError, match="in use"):
                check_port_free("127.0.0.1", port)
        with pytest.raises(StartupError, match="in use"):
            PortReservation("127.0.0.1", ports)
    reservation.close()
    socket.create_server(("127.0.0.1", reservation.ports.http)).close()


def test_the_scheduler_refuses_a_folder_that_others_can_enter(tiny, tmp_path):
    tmp_path.chmod(0o750)
    with pytest.raises(StartupError, match="only this user"):
        SchedulerServer(str(tiny), RouterSettings(), "", socket_in(tmp_path))
