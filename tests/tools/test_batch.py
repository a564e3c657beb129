"""`phasesplit batch`: reading the input, writing the output, retrying and resuming."""

import asyncio
import json
import re
import sqlite3
from pathlib import Path

import pytest

from phasesplit.rpc.credentials import CallerAccess, read_identity
from phasesplit_app.batch import sender
from phasesplit_app.batch.entries import count_entries, read_entries
from phasesplit_app.batch.results import Results
from phasesplit_app.files.lines import FileError
from tests.support.certificates import write_certificate
from tests.support.cluster import FixedSplit, eventually, run
from tests.support.models.batches import assert_answered, request_lines
from tests.support.processes import Server, assert_short_error, is_alive, phasesplit

SAVED = Path(__file__).parents[1] / "saved"
LINES = request_lines(6)
CLEAN = "".join(LINES)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.jsonl").write_text(CLEAN)
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def answer(cluster, source, output, model="model", callers=None):
    async def send():
        with Results(output) as results:
            rest = results.skip_done(read_entries(source, model))
            address = cluster.url.removeprefix("http://")
            await sender.Sender(address, callers or CallerAccess(), 4).send(rest, results)

    run(send())
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t\n").rstrip(),
        "[\n" + CLEAN.replace("\n", ",\n") + "]",
        CLEAN.replace("custom_id", "Custom ID").replace("url", "URL").replace("POST", "post"),
        CLEAN.replace('"method": "POST", ', "").replace("/v1", ""),
    ],
    ids=["Windows", "empty lines", "commas", "letter case", "shorthand"],
)
def test_the_input_reads_the_same_however_it_was_saved(files, content):
    files[0].write_bytes(content.encode())

    entries = [(e.custom_id, e.url, json.loads(e.body)) for e in read_entries(files[0], "")]

    records = map(json.loads, LINES)
    assert entries == [(r["custom_id"], r["url"], r["body"] | {"stream": False}) for r in records]


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_are_answered(server, files):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "stream": True}
    good = {"custom_id": "chat", "url": "/v1/chat/completions", "body": chat}
    lines = {
        b"My requests": "not JSON",
        b"caf\xe9": "not UTF-8",
        b"x" * (17 << 20): "limit of 16 MiB",
        json.dumps(good).encode(): None,
        json.dumps(good).encode() + b" ": "line 4 has the same custom_id",
        json.dumps(good | {"custom_id": None}).encode(): "custom_id is missing",
        json.dumps(good | {"custom_id": 1, "url": "/v1/embeddings"}).encode(): "url is",
        json.dumps(good | {"custom_id": 2, "body": chat | {"top_p": 7}}).encode(): "top_p is 7",
    }
    files[0].write_bytes(b"\n".join(lines))

    records = answer(server, *files)

    for number, (record, problem) in enumerate(zip(records, lines.values(), strict=True), 1):
        if problem:
            assert record["error"]["message"].startswith(f"Line {number}: ")
            assert problem in record["error"]["message"]
    assert (records[3]["error"], records[3]["response"]["body"]["object"]) == (
        None,
        "chat.completion",
    )
    assert records[7]["response"]["status_code"] == 400


def test_duplicate_ids_are_found_with_no_sql_that_needs_sqlite_3_35(files, monkeypatch):
    statements, connect = [], sqlite3.connect

    def connect_and_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_and_trace)
    files[0].write_text("".join(LINES[index] for index in (0, 1, 1, 2, 1)))

    problems = [entry.problem for entry in read_entries(files[0], "")]

    duplicate = "line 2 has the same custom_id."
    assert problems == ["", "", duplicate, "", duplicate]
    assert statements
    assert not re.search("RETURNING|ON CONFLICT", " ".join(statements), re.I)


@pytest.mark.parametrize("content", ["", "prompt,max_tokens\nhello,5\n", f"[{LINES[0]}]"])
def test_a_file_with_no_request_is_refused(files, content):
    files[0].write_text(content)
    with pytest.raises(FileError, match=r"no request|No line is a request"):
        count_entries(files[0], ["model"])


@pytest.mark.slow
def test_output_cut_at_any_byte_resumes_with_no_line_lost_or_doubled(server, tiny, files):
    source, output = files
    answer(server, *files)
    whole = output.read_bytes()

    for size in range(len(whole) + 1):
        output.write_bytes(whole[:size])
        with Results(output) as results:
            rest = [entry.line for entry in results.skip_done(read_entries(source, "model"))]
        assert output.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]
        assert rest == list(range(whole[:size].count(b"\n") + 1, 7))
    output.write_bytes(whole[: len(whole) // 2 + 9])
    assert_answered(answer(server, *files), tiny, 6)


@pytest.mark.parametrize("change", ["notes", "model", "edited input", "shorter input"])
def test_an_unrelated_output_file_is_never_changed(server, files, change):
    source, output = files
    answer(server, *files)
    if change == "notes":
        output.write_text("my notes")
    source.write_text(
        {"edited input": CLEAN.replace("r3", "r9"), "shorter input": LINES[0]}.get(change, CLEAN)
    )
    before = output.read_bytes()

    with pytest.raises(FileError, match="Choose another --output"):
        answer(server, *files, model="other" if change == "model" else "model")
    assert output.read_bytes() == before


def test_output_of_format_1_still_resumes(tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_bytes((SAVED / "batch-1.jsonl").read_bytes())

    with Results(output) as results:
        rest = list(results.skip_done(read_entries(SAVED / "batch-1-input.jsonl", "model")))

    assert (results.done, results.failed, rest) == (3, 1, [])


def test_an_outage_and_a_full_queue_are_retried_with_a_key_and_tls(tiny, files, monkeypatch):
    monkeypatch.setattr(sender, "_RETRY_AFTER_S", 0.05)
    identity = read_identity(*write_certificate(files[0].parent, "elsewhere"), "--tls")
    callers = CallerAccess(("key",), (), identity)

    async def add_worker_later():
        await asyncio.sleep(0.5)
        await asyncio.to_thread(cluster.add_worker, "mixed-0", kv_cache_tokens=32)

    async def begin():
        return asyncio.create_task(add_worker_later())

    with FixedSplit(tiny, 0, 0, 0, max_queued=1, callers=callers) as cluster:
        adding = run(begin())
        assert_answered(answer(cluster, *files, callers=callers), tiny, 6)
        eventually(adding.done)


def test_mistakes_are_reported_before_a_server_starts(files):
    source, output = files
    command = ("batch", "no-model", "--input", source, "--output")

    assert_short_error(phasesplit(*command, source), "already uses it")
    source.write_text(CLEAN.replace('"body": {', '"body": {"model": "gpt", '))
    assert_short_error(phasesplit(*command, output), "asks for 'gpt'.*--served-model-name")
    source.write_text(CLEAN)
    with Results(output):
        assert_short_error(phasesplit(*command, output), "another job is writing")


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(tiny, files):
    source, output = files
    source.write_text("".join(request_lines(400)))
    command = ("batch", tiny, "--input", source, "--output", output, "--dtype", "float32")
    command += ("--prefill", 0, "--decode", 0, "--mixed", 1)  # One worker starts sooner than two.
    with Server(*command, "--max-queued", 4) as first:
        eventually(lambda: output.exists() and output.stat().st_size > 5000, timeout_s=200)
        family = first.family()
        first.process.kill()
        second = phasesplit(*command)
        for process in filter(is_alive, family):
            process.kill()

    assert second.returncode == 0, second.stderr
    assert "Resuming after" in second.stderr
    assert_answered([json.loads(line) for line in output.read_text().splitlines()], tiny, 400)
    assert "Starting Ray" not in phasesplit(*command).stderr
