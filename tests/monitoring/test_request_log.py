"""What the request log and the metrics say about who called, and why a call was refused."""

import http.client
import json
import logging
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import router
from phasesplit.core.errors import Unavailable
from phasesplit.rpc.credentials import CallerAccess
from phasesplit.rpc.key_list import parse_keys
from phasesplit.v1.inference_pb2 import GenerateRequest, Options, TokenIds
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from router.api import refusals
from router.api.auth import ANONYMOUS, AuthPolicy
from router.api.call_log import CallLog
from router.outputs.call_metrics import CallMetrics
from tests.support.cluster import eventually
from tests.support.front_ends import FrontEndCluster

KEYS = parse_keys(
    b"sk-search name=search\nsk-ads name=ads\nsk-few name=few rpm=1\nsk-unnamed", "keys", True
)
SMALL = {"prompt": [5, 6], "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    callers = CallerAccess(tuple(KEYS), ("sk-admin",), key_settings=KEYS)
    with FrontEndCluster(tiny, 0, 0, 1, callers=callers) as cluster:
        yield cluster


@pytest.fixture
def next_line(caplog):
    caplog.set_level(logging.INFO, "phasesplit.requests")

    def lines():
        while True:
            record = eventually(lambda: caplog.records and caplog.records.pop(0))
            if record.name == "phasesplit.requests":
                assert record.message.isprintable()
                assert "sk-" not in record.message
                yield json.loads(record.message)

    return lines().__next__


def post(cluster, key, request_id):
    connection = http.client.HTTPConnection(cluster.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {key}", "X-Request-ID": request_id}
    connection.request("POST", "/v1/completions", json.dumps(SMALL), headers)
    with connection.getresponse() as response:
        response.read()
    connection.close()
    return response


def generate(cluster, key, request_id):
    request = GenerateRequest(tokens=TokenIds(ids=[5]), options=Options(max_tokens=1))
    metadata = [("authorization", f"Bearer {key}"), ("x-request-id", request_id)]
    with grpc.insecure_channel(cluster.address) as channel:
        list(InferenceStub(channel).Generate(request, metadata=metadata))


def test_a_line_has_the_keys_name_and_the_callers_id_but_the_live_page_has_neither(
    cluster, next_line
):
    response = post(cluster, "sk-search", "order-17")
    line = next_line()
    assert (line["key"], line["client_request_id"]) == ("search", "order-17")
    assert (line["id"], "error" in line) == (response.headers["X-Request-Id"], False)
    generate(cluster, "sk-search", "order-18")
    assert next_line().items() >= {"key": "search", "client_request_id": "order-18"}.items()
    cluster.http("/v1/completions", SMALL, "sk-unnamed")
    assert not {"key", "client_request_id"} & next_line().keys()

    live = eventually(
        lambda: line["id"] in (text := cluster.http("/live", key="sk-ads")[2]) and text
    )
    assert "order-" not in live
    assert "search" not in live


def test_the_callers_id_stays_short_text(cluster, next_line):
    post(cluster, "sk-search", b'", "outcome": "x\t\xff\xe2\x80\xa8' + b"a" * 5000)
    line = next_line()
    assert line["outcome"] == "ok"
    assert line["client_request_id"] == '", "outcome": "x???'.ljust(128, "a")


def chat(**fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "PRIVATE"}], **fields}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (chat(top_p=7), "top_p is invalid."),
        (chat(messages="PRIVATE"), "messages is invalid."),
        (chat(messages=[{"role": "user", "content": {"PRIVATE": 1}}]), "messages is invalid."),
        (chat(model="PRIVATE"), "There is no model."),
        (chat(PRIVATE="PRIVATE"), "A parameter is not supported."),
        (chat(stop=["PRIVATE"] * 65), "There are 65 items in stop. The limit is 64."),
        (chat(guided_json="PRIVATE"), "The schema is not JSON."),
        (chat(max_tokens=10**6), "This model's maximum context length is"),
        (("/v1/completions", {}), "prompt is missing."),
        (("/v1/completions", {"prompt": [987654]}), "A token id is out of range."),
        (("/v1/responses", b'{"input": PRIVATE'), "The body is not valid JSON."),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_none_of_the_callers_text(
    cluster, next_line, call, reason
):
    assert cluster.http(*call, "sk-search")[0] in (400, 404)
    line = next_line()
    assert (line["outcome"], line["key"]) == ("invalid", "search")
    assert line["error"].startswith(reason)
    assert "PRIVATE" not in str(line)


def test_a_librarys_words_are_left_out_of_a_failure():
    failed = Unavailable("The worker could not apply the reply's format: bad regex PRIVATE")
    assert refusals.loggable_reason(failed) == "The worker could not apply the reply's format"
    assert refusals.loggable_reason(KeyError("PRIVATE")) == "The server failed with KeyError."


def test_each_phrase_that_may_be_logged_is_still_one_of_the_routers():
    files = Path(router.__file__).parent.rglob("*.py")
    source = "".join(each.read_text() for each in files if each.name != "refusals.py")
    assert [each for each in refusals.PHRASES if each not in source] == []


def test_a_wrong_key_is_logged_on_both_apis(cluster, next_line):
    assert post(cluster, "sk-wrong", "one").status == 401
    with pytest.raises(grpc.RpcError):
        generate(cluster, "sk-wrong", "two")
    lines = [next_line(), next_line()]
    assert [(each["api"], each["client_request_id"]) for each in lines] == [
        ("http", "one"),
        ("grpc", "two"),
    ]
    assert {(each["outcome"], each["error"]) for each in lines} == {
        ("unauthenticated", "The key is missing or wrong.")
    }


def test_a_request_that_never_becomes_a_call_is_logged_too(cluster, next_line):
    assert cluster.http("/detokenize", {"tokens": "private"}, "sk-search")[0] == 400
    with grpc.insecure_channel(cluster.address) as channel:
        method = channel.stream_stream("/phasesplit.v1.Inference/Generate")
        with pytest.raises(grpc.RpcError):
            list(method(iter([]), metadata=[("authorization", "Bearer sk-search")]))
    lines = [next_line(), next_line()]
    assert [(each["api"], each["key"], each["outcome"]) for each in lines] == [
        ("http", "search", "invalid"),
        ("grpc", "search", "invalid"),
    ]
    assert "private" not in lines[0]["error"]
    assert lines[1]["error"] == "The call has no request message."


def test_a_removed_key_is_named_and_a_flood_of_wrong_keys_is_only_counted(caplog, next_line):
    auth = AuthPolicy(CallerAccess(tuple(KEYS), key_settings=KEYS), "127.0.0.1")
    auth.set_keys(CallerAccess(("sk-new",)))
    log = CallLog(metrics := CallMetrics(logs=True), None)
    log.add_unauthenticated("http", auth.caller_of("Bearer sk-ads", {}))
    assert next_line()["key"] == "ads"
    for _ in range(1000):
        log.add_unauthenticated("http", ANONYMOUS)
    assert metrics.outcomes["unauthenticated"] == 1001
    assert metrics.by_key == {"ads": {"unauthenticated": 1}}
    assert len(caplog.records) < 100


def test_the_metrics_count_tokens_and_calls_by_key_name(cluster, next_line):
    def samples(key="sk-admin"):
        families = text_string_to_metric_families(cluster.http("/metrics", key=key)[2])
        return {
            (sample.name.removeprefix("phasesplit_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    assert [post(cluster, "sk-few", "").status for _ in range(2)] == [200, 429]
    refused = [next_line(), next_line()][1]
    assert refused["outcome"] == "rate_limited"
    assert "1 requests per minute" in refused["error"]
    for _ in range(8):
        cluster.http("/v1/completions", SMALL | {"prompt": [9] * 17, "n": 2}, "sk-ads")
    assert cluster.http("/detokenize", {"tokens": "text"}, "sk-ads")[0] == 400
    expected = {
        ("key_requests_total", "ads", "invalid"): 1,
        ("key_requests_total", "ads", "ok"): 8,
        ("key_prompt_tokens_total", "ads"): 8 * 17,
        ("key_cached_tokens_total", "ads"): 7 * 16,
        ("key_output_tokens_total", "ads"): 8 * 2 * 4,
        ("key_output_tokens_total", "few"): 4,
        ("key_requests_total", "few", "rate_limited"): 1,
        ("requests_total", "rate_limited"): 1,
        ("requests_total", "overloaded"): 0,
    }
    eventually(lambda: samples().items() >= expected.items())
    as_caller = samples("sk-ads")
    assert {name[1] for name in as_caller if name[0].startswith("key_")} == {"ads"}
    assert as_caller["requests_total", "rate_limited"] == 1
