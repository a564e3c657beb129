import base64
import json
import re
import signal
import socket
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.cluster import FixedSplit, eventually, run
from tests.support.mock_openai import MockOpenAi
from tests.support.processes import COMMAND, assert_short_error, phasesplit

SMALL = ("--prompt-tokens", 40, "--output-tokens", 6, "--requests", 8, "--rate", 50)
SAVED = Path(__file__).parents[1] / "saved" / "loadtest-1.json"


@pytest.fixture
def mock():
    server = run(MockOpenAi(ttft_s=0.05, gap_s=0.001).__aenter__())
    yield server
    run(server.__aexit__())


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("pools", [(1, 1, 0), (0, 0, 1)], ids=["split", "unsplit"])
def test_a_phasesplit_server_reports_stage_timings(tiny, pools):
    with FixedSplit(tiny, *pools) as cluster:
        done = phasesplit("loadtest", f"grpc://{cluster.address}", *SMALL, "--json", "-")

    assert done.returncode == 0, done.stderr
    saved = json.loads(done.stdout)
    assert [saved[name] for name in ("requests", "failed")] == [8, 0]
    assert [saved[name] for name in ("prompt_tokens", "output_tokens")] == [320, 48]
    assert (saved["stages"]["transfer_s"]["p50"] > 0) == (pools[0] == 1)
    for record in saved["runs"][0]["records"]:
        assert 0 < sum(record["timing"].values()) < record["ended_s"] - record["planned_s"]


def test_requests_too_long_for_our_server_are_counted_or_left_out_on_request(server, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("prompt_tokens,output_tokens\n10,2\n2047,2\n5000,2\n")
    command = (
        "loadtest",
        f"grpc://{server.address}",
        "--trace",
        trace,
        "--rate",
        100,
        "--json",
        "-",
    )

    sent, skipped = phasesplit(*command), phasesplit(*command, "--skip-longer-than", 2048)

    assert json.loads(sent.stdout)["failures"] == {"too_long": 2}
    assert "2 failed as too_long" in sent.stderr
    assert json.loads(skipped.stdout)["workload"]["left_out"] == 2


def test_a_missed_slo_exits_with_status_3(mock):
    met, missed = (phasesplit("loadtest", mock.url, *SMALL, "--ttft", s) for s in (600, 0.04))

    assert (met.returncode, missed.returncode) == (0, 3)
    assert "The SLO was missed" in missed.stdout


def test_a_dry_run_describes_the_workload_and_contacts_nothing(mock):
    done = phasesplit("loadtest", mock.url, *SMALL, "--prompt-scale", 2, "--dry-run", "--json", "-")

    saved = json.loads(done.stdout)
    assert [saved[name] for name in ("requests", "prompt_tokens", "output_tokens")] == [8, 640, 48]
    assert not mock.bodies


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_an_unreachable_target_is_named(scheme, closed_port):
    done = phasesplit("loadtest", f"{scheme}://127.0.0.1:{closed_port}")

    assert_short_error(done, f"127.0.0.1:{closed_port}")


def test_outputs_are_checked_before_the_test_and_never_overwrite_the_trace(mock, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("prompt_tokens,output_tokens\n10,2\n")
    command = ("loadtest", mock.url, "--trace", trace, "--json")

    assert_short_error(phasesplit(*command, trace), "already uses it")
    assert_short_error(phasesplit(*command, tmp_path / "no" / "out.json"), "cannot be written")
    assert not mock.bodies


def test_our_api_key_never_goes_to_a_url(mock, monkeypatch):
    monkeypatch.setenv("PHASESPLIT_API_KEY", "ours")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    assert phasesplit("loadtest", mock.url, *SMALL).returncode == 0
    assert not any("Authorization" in headers for headers in mock.headers)


def test_ctrl_c_keeps_what_was_measured(mock, tmp_path):
    saved, report = tmp_path / "saved.json", tmp_path / "report.html"
    flags = ("--output-tokens", "2", "--concurrency", "1", "--requests", "5000")
    line = [*COMMAND, "loadtest", mock.url, *flags, "--json", saved, "--report", report]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        eventually(lambda: len(mock.bodies) > 5, timeout_s=120)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()

    assert process.returncode == 130
    assert "Traceback" not in errors
    metrics = json.loads(saved.read_text())
    assert 4 <= metrics["requests"] < 5000
    assert metrics["failed"] == 0
    assert "Interrupted" in report.read_text()


def test_saved_runs_are_compared_in_one_report_with_labels_escaped(mock, tmp_path):
    label, saved, report = "_<script>$a^$</script>", tmp_path / "a.json", tmp_path / "report.html"
    phasesplit("loadtest", mock.url, *SMALL, "--json", saved, "--label", label)

    done = phasesplit("report", saved, SAVED, "--output", report)

    assert done.returncode == 0, done.stderr
    page = report.read_text()
    assert "<script" not in page
    assert "_&lt;script&gt;$a^$" in page
    assert "different workloads" in page
    assert "No verdict" in page
    assert "No verdict" in done.stdout
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4
    charts = [base64.b64decode(each.removeprefix("data:image/svg+xml;base64,")) for each in sources]
    assert label in ElementTree.fromstring(charts[0]).itertext()


def test_a_result_of_format_1_keeps_every_value_when_saved_again():
    from phasesplit_app.loadtest.result import as_json, read_result

    def check_kept(old, new):
        if isinstance(old, dict):
            for key in old.keys() - {"warnings"}:
                check_kept(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                check_kept(*pair)
        else:
            assert new == pytest.approx(old)

    check_kept(json.loads(SAVED.read_text()), json.loads(as_json(read_result(SAVED))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format_version is 2"),
        ({"runs": []}, "not the result of"),
        ({"runs": [{"rate": "fast"}]}, r"runs\.0\.rate"),
    ],
)
def test_an_invalid_result_file_is_refused(tmp_path, change, message):
    path = tmp_path / "result.json"
    path.write_text(json.dumps(json.loads(SAVED.read_text()) | change))

    assert_short_error(phasesplit("report", path), message)
