"""OpenTelemetry traces, as a collector receives them."""

import itertools
import json
import logging
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib import metadata
from unittest.mock import Mock, patch

import grpc
import pytest
from openai import BadRequestError
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from phasesplit.core.errors import StartupError
from phasesplit.rpc.credentials import CallerAccess
from phasesplit.v1.inference_pb2 import GenerateRequest, Options, TokenIds
from phasesplit.v1.inference_pb2_grpc import InferenceStub
from router.tracing.settings import read_trace_export, start_tracer
from tests.monitoring.collector import Collector, attributes
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.front_ends import FrontEndCluster
from tests.support.models.checkpoints import random_prompt

PARENT_ID = "00f067aa0ba902b7"
SMALL = {"prompt": [5, 6], "max_tokens": 2}


@contextmanager
def tracing(flag, **variables):
    """The variables reach the router only through its settings, as they do on another node."""
    with patch.dict(os.environ, {"OTEL_BSP_SCHEDULE_DELAY": "10", **variables}):
        callers = CallerAccess(traces=read_trace_export(flag))
    with patch.dict(os.environ):
        yield callers


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module", params=["one process, grpc", "front ends, http/protobuf"])
def traced(request, tiny, collector):
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-token=abc"}
    kind, flag, service = FixedSplit, f"grpc://{collector.grpc_address}", "phasesplit"
    if request.param.startswith("front ends"):
        kind, flag, service = FrontEndCluster, None, "chat"
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.http_url
        variables |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": service}
    with tracing(flag, **variables) as callers:
        cluster = kind(tiny, callers=callers, policy="static", prefix_cache=False)
    with cluster:
        cluster.service_name = service
        yield cluster


def new_parent(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}", "tracestate": "a=b"}


def complete(cluster, headers, **options):
    with cluster.openai() as openai:
        return openai.completions.create(model="", **SMALL | options, extra_headers=headers)


def test_a_grpc_call_continues_the_callers_trace_with_a_span_for_each_stage(traced, collector):
    trace_id, headers = new_parent()
    options = Options(max_tokens=5, ignore_eos=True)
    request = GenerateRequest(tokens=TokenIds(ids=random_prompt(30)), options=options)
    began_ns = time.time_ns()
    with grpc.insecure_channel(traced.address) as channel:
        first, *_, last = InferenceStub(channel).Generate(request, metadata=[*headers.items()])
    spans = collector.trace(trace_id)

    call = spans.pop("llm_request")
    assert (call.parent_span_id.hex(), call.trace_state) == (PARENT_ID, "a=b")
    assert (call.kind, call.status.code) == (Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    expected = {"gen_ai.usage.prompt_tokens": 30, "gen_ai.usage.completion_tokens": 5}
    expected["gen_ai.request.id"] = first.started.request_id
    assert attributes(call).items() >= expected.items()
    assert list(spans) == ["queue", "prefill", "transfer", "decode"]
    times_ns = [began_ns, call.start_time_unix_nano]
    for name, span in spans.items():
        assert span.parent_span_id == call.span_id
        times_ns += span.start_time_unix_nano, span.end_time_unix_nano
        reported_s = getattr(last.finished.timing, f"{name}_s")
        assert (times_ns[-1] - times_ns[-2]) / 1e9 == pytest.approx(reported_s, abs=1e-5)
    times_ns += call.end_time_unix_nano, time.time_ns()
    assert all(earlier <= later for earlier, later in itertools.pairwise(times_ns))
    assert attributes(spans["decode"]) == {"phasesplit.worker": "decode-0"}
    assert attributes(spans["transfer"]) == {"phasesplit.kv_bytes": 30 * 3 * 2 * 2 * 16 * 4}
    assert collector.resource["service.name"] == traced.service_name
    assert collector.headers["x-token"] == "abc"


def test_http_continues_a_trace_too_unless_the_caller_does_not_sample_it(traced, collector):
    unsampled_id, headers = new_parent("00")
    complete(traced, headers)
    trace_id, headers = new_parent()
    with pytest.raises(BadRequestError):
        complete(traced, headers | {"X-Request-Id": "order-17"}, prompt="PRIVATE", top_p=7)

    (call,) = collector.trace(trace_id).values()
    assert call.parent_span_id.hex() == PARENT_ID
    expected = {"phasesplit.error": "top_p is invalid.", "phasesplit.client_request_id": "order-17"}
    assert attributes(call).items() >= expected.items()
    assert b"PRIVATE" not in call.SerializeToString()
    assert unsampled_id not in {each.trace_id.hex() for each in collector.spans}


@pytest.mark.parametrize("headers", [{}, {"traceparent": "PRIVATE", "tracestate": "PRIVATE"}])
def test_with_no_usable_parent_a_trace_begins_and_the_log_names_it(
    traced, collector, caplog, headers
):
    caplog.set_level(logging.INFO, "phasesplit.requests")
    call_id = complete(traced, headers).id.removeprefix("cmpl-")
    (line,) = eventually(lambda: [each for each in caplog.messages if call_id in each])
    spans = collector.trace(json.loads(line)["trace_id"])
    assert (spans["llm_request"].parent_span_id, "prefill" in spans) == (b"", True)
    assert "PRIVATE" not in caplog.text


def test_calls_go_on_while_the_collector_hangs_and_the_server_still_stops(tiny):
    # With no deadline on exports, anything that waited for the collector would wait for ever.
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
    variables["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = "4"
    with Collector() as collector, tracing(collector.grpc_address, **variables) as callers:
        collector.answers.clear()
        with patch("router.tracing.spans._CLOSE_TIMEOUT_S", 0.1):
            with Cluster(tiny, 0, 0, 1, callers=callers) as cluster:
                cluster.http("/v1/completions", SMALL)
                eventually(lambda: collector.headers)
                assert {cluster.http("/v1/completions", SMALL)[0] for _ in range(20)} == {200}
        assert collector.spans == []


def test_the_last_spans_are_sent_at_the_end_and_a_servers_fault_is_an_error(tiny, collector):
    trace_id, headers = new_parent()
    with tracing(collector.grpc_address, OTEL_BSP_SCHEDULE_DELAY="1000000") as callers:
        with Cluster(tiny, 0, 0, 0, callers=callers) as cluster:
            with pytest.raises(Exception, match="503"):
                complete(cluster, headers)
    status = collector.trace(trace_id)["llm_request"].status
    assert (status.code, "first workers" in status.message) == (Status.STATUS_CODE_ERROR, True)


def test_opentelemetry_is_not_imported_while_tracing_is_off():
    script = (
        "import sys, phasesplit_app.cli.main, router.server\n"
        "from router.tracing.settings import read_trace_export, start_tracer\n"
        "assert start_tracer(read_trace_export(None), '') is None\n"
        "assert not [name for name in sys.modules if name.startswith('opentelemetry')]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_missing_packages_stop_the_flag_but_not_a_platforms_variable(monkeypatch, caplog):
    monkeypatch.setattr(metadata, "version", Mock(side_effect=metadata.PackageNotFoundError))
    with pytest.raises(StartupError, match="extra `tracing`"):
        read_trace_export("127.0.0.1:4317")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317")
    assert read_trace_export(None) is None
    assert "Calls are not traced" in caplog.text


@pytest.mark.parametrize(
    ("flag", "variables", "message"),
    [
        ("127.0.0.1:port", {}, "write it as http://HOST:4317"),
        ("http://127.0.0.1:4318/v1/traces", {}, "For grpc"),
        ("127.0.0.1:4318", {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}, "/v1/traces"),
        ("127.0.0.1:4317", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "'http/json'. It must be"),
        (None, {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "Check the OTEL_.*max_queue_size"),
    ],
)
def test_a_wrong_setting_stops_the_start(collector, flag, variables, message):
    flag = flag or collector.grpc_address
    with pytest.raises(StartupError, match=message), tracing(flag, **variables) as callers:
        start_tracer(callers.traces, "")


def test_a_platforms_variables_do_not_stop_a_router_that_cannot_use_them(collector, caplog):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.grpc_address}"}
    with tracing(None, OTEL_BSP_MAX_QUEUE_SIZE="-1", **variables) as callers:
        assert callers.traces
        assert start_tracer(callers.traces, "") is None
    assert "Calls are not traced" in caplog.text


def test_the_standard_switch_turns_tracing_off():
    with tracing("127.0.0.1:4317", OTEL_SDK_DISABLED="true") as callers:
        assert not callers.traces
