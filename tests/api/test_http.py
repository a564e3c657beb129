"""The HTTP server apart from generating: limits, keys, health and metrics."""

import asyncio
import json
import logging
import re
import secrets
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from openai import AuthenticationError
from prometheus_client.parser import text_string_to_metric_families

from phasesplit import Client
from phasesplit.rpc.credentials import CallerAccess, read_identity
from router.server import Router
from router.settings import Ports, RouterSettings
from tests.support.certificates import write_certificate
from tests.support.cluster import Cluster, FixedSplit, eventually, run
from tests.support.models.checkpoints import random_prompt

SMALL = {"prompt": [5, 6], "max_tokens": 4, "ignore_eos": True}


def nested_schema(depth):
    return {"type": "array", "items": nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"\xff", 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b"{}", 400, "prompt is missing"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "limit of 200"),
        (b'{"prompt": [' + b"1," * 2_000_000 + b"1]}", 413, "limit is 2000000"),
        (b" " * (17 << 20), 413, "17825792 bytes.*limit is 16777216"),
        ({"prompt": "a", "guided_json": nested_schema(70)}, 400, "limit of 64"),
        ({"prompt": "a", "guided_regex": "a" * (2 << 20)}, 400, "limit is 1048576"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_or_oversized_body_is_refused_in_openais_form(server, body, status, message):
    got, _, text = server.http("/v1/completions", body)

    assert got == status
    assert re.search(message, json.loads(text)["error"]["message"])


def test_a_wrong_path_or_method_says_what_is_right(server):
    status, _, text = server.http("/chat/completions", {})
    assert (status, "ends in /v1" in text) == (404, True)
    assert server.http("/v1/completions")[0] == 405


def test_streams_go_on_while_a_large_prompt_is_being_tokenized(server, tiny, monkeypatch):
    encoder = server.router.front_end.service.validator.encoder
    encode, entered, released = encoder.encode_text, threading.Event(), threading.Event()

    def held(*arguments):
        entered.set()
        assert released.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(encoder, "encode_text", held)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.http, "/tokenize", {"prompt": "the " * 25_000})
        refused = pool.submit(server.http, "/v1/completions", {"prompt": "the " * 25_000})
        entered.wait()
        reply = server.client.generate([5], max_tokens=9, temperature=0, ignore_eos=True)
        released.set()
    assert reply.token_ids == tiny.greedy([5], 9)
    assert json.loads(large.result()[2])["count"] == 25_002
    assert refused.result()[0] == 400


def test_leaving_before_a_whole_reply_cancels_it(split):
    body = json.dumps(SMALL).encode()
    split.gates["prefill-0"].close()
    with socket.create_connection(("127.0.0.1", split.router.ports.http)) as caller:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        caller.sendall(head % len(body) + body)
        eventually(lambda: split.dispatcher.active)
    eventually(lambda: not split.dispatcher.active)


def test_keys_and_tls_guard_every_route_but_health_and_the_empty_page(tiny, tmp_path):
    certificate, key = write_certificate(tmp_path, "localhost")
    callers = CallerAccess(("caller",), ("admin",), read_identity(certificate, key, "--tls"))
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    with Cluster(tiny, 0, 0, 1, callers=callers) as cluster:

        def statuses(path, body=None):
            keys = ("", "wrong", "admin", "caller")
            return [cluster.http(path, body, key, context)[0] for key in keys]

        for path in ("/", "/health", "/ready"):
            assert statuses(path) == [200] * 4
        for path in ("/metrics", "/live"):
            assert statuses(path) == [401, 401, 200, 200]
        assert statuses("/v1/models") == statuses("/v1/completions", SMALL) == [401, 401, 401, 200]
        assert statuses("/tokenize", {"prompt": "a"}) == [401, 401, 401, 200]
        with pytest.raises(OSError, match=r"closed|reset"):
            cluster.http("/health")


def test_openais_client_sees_a_wrong_key(tiny):
    with Cluster(tiny, 0, 0, 0, callers=CallerAccess(("caller",))) as cluster:
        with cluster.openai("wrong") as openai, pytest.raises(AuthenticationError):
            openai.models.list()


def test_with_no_worker_it_is_healthy_and_not_ready(tiny):
    with Cluster(tiny, 0, 0, 0) as cluster:
        assert (cluster.http("/health")[0], cluster.http("/ready")[0]) == (200, 503)
        status, headers, _ = cluster.http("/v1/completions", SMALL)
        assert (status, headers["Retry-After"]) == (503, "1")


def test_a_stopping_server_finishes_its_requests_and_takes_no_more(tiny):
    async def begin_to_stop():
        return asyncio.create_task(cluster.router.finish_requests(60))

    with FixedSplit(tiny, 0, 0, 1) as cluster, ThreadPoolExecutor() as pool:
        cluster.gates["mixed-0"].close()
        under_way = pool.submit(cluster.http, "/v1/completions", SMALL)
        eventually(lambda: cluster.dispatcher.active)
        stopping = run(begin_to_stop())
        eventually(lambda: cluster.http("/ready")[0] == 503)
        assert (cluster.http("/v1/completions", SMALL)[0], stopping.done()) == (503, False)
        cluster.gates["mixed-0"].open()
        assert under_way.result()[0] == 200
        eventually(stopping.done)


def test_metrics_and_the_log_count_what_happened_and_the_alerts_name_real_metrics(tiny, caplog):
    caplog.set_level(logging.INFO, "phasesplit.requests")
    with FixedSplit(tiny) as cluster:
        reply = cluster.client.generate(random_prompt(30), max_tokens=5, ignore_eos=True)
        _, headers, _ = cluster.http("/v1/completions", SMALL)
        cluster.http("/v1/completions", {"prompt": "private words", "top_p": 7})
        eventually(cluster.is_idle)
        families = list(text_string_to_metric_families(cluster.http("/metrics")[2]))

    samples = {
        (sample.name.removeprefix("phasesplit_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("time_to_first_token_seconds_count",): 2,
        ("token_gap_seconds_count",): 4 + 3,
        ("stage_seconds_count", "transfer"): 2,
        ("prompt_tokens_total",): 32,
        ("output_tokens_total",): 9,
        ("kv_bytes_total",): 32 * 3 * 2 * 2 * 16 * 4,
        ("requests_total", "ok"): 2,
        ("requests_total", "invalid"): 1,
        ("recoveries_total",): 0,
        ("queued_requests",): 0,
        ("worker_total_blocks", "decode", "decode-0"): 256,
    }
    assert {name: samples[name] for name in expected} == expected
    lines = [json.loads(each.message) for each in caplog.records if each.name.endswith("requests")]
    assert [line["id"] for line in lines[:2]] == [reply.request_id, headers["X-Request-Id"]]
    assert [line["outcome"] for line in lines] == ["ok", "ok", "invalid"]
    assert "private" not in caplog.text


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize("frontends", [0, 1])
def test_the_ipv6_wildcard_accepts_ipv4_too_on_both_apis(tiny, frontends):
    async def start():
        router = Router(str(tiny), settings)
        task = asyncio.create_task(router.run())
        await router.front_end.listening.wait()
        return router.ports, task

    async def stop():
        task.cancel()
        await asyncio.wait([task])

    callers = CallerAccess((key := secrets.token_hex(),))
    settings = RouterSettings(
        "::", Ports(0, 0), frontends=frontends, preload_sandbox=False, callers=callers
    )
    ports, task = run(start())
    try:
        for host in ("127.0.0.1", "[::1]"):
            with closing(HTTPConnection(f"{host}:{ports.http}")) as connection:
                connection.request("GET", "/health")
                assert connection.getresponse().status == 200
            with Client(f"{host}:{ports.grpc}", api_key=key) as client:
                assert client.status().model == str(tiny)
    finally:
        run(stop())
