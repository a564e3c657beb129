"""`batch` gives up on a line that keeps breaking the server, and on no other."""

import asyncio
import json
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from phasesplit.rpc.credentials import CallerAccess
from phasesplit_app.batch import sender
from phasesplit_app.batch.entries import read_entries
from phasesplit_app.batch.results import Results


class FragileServer:
    """A line's prompt says what it does. A crash breaks every connection, and an outage follows."""

    def __init__(self, outage_probes):
        self.tries, self.crashes = Counter(), 0
        self._outage_probes, self._probes_left = outage_probes, 0
        self._connections = set()

    async def ready(self, _):
        self._probes_left = max(0, self._probes_left - 1)
        return web.Response(status=503 if self._probes_left else 200)

    async def complete(self, request):
        prompt = (await request.json())["prompt"]
        action, _, times = prompt.partition(" ")
        if self._probes_left:
            return error_response(503)
        self.tries[prompt] += 1
        self._connections.add(request.transport)
        try:
            if self.tries[prompt] > int(times or 10**9):
                action = "fine"
            if action == "crash":
                self.crashes += 1
                assert self.crashes < 50
                self._probes_left = self._outage_probes
                for transport in filter(None, self._connections):
                    transport.abort()
            elif action == "kill-workers":
                self._probes_left = self._outage_probes
                return error_response(503)
            elif action == "plain":
                return web.Response(status=500, text="Server got itself\nin trouble")
            elif action.isdigit():
                return error_response(int(action))
            await asyncio.sleep(0.02)
            return web.json_response({})
        finally:
            self._connections.discard(request.transport)


def error_response(status):
    return web.json_response({"error": {"message": "No.", "code": str(status)}}, status=status)


@pytest.fixture
def answer(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_RETRY_AFTER_S", 0.002)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    async def send(server):
        app = web.Application()
        app.add_routes([web.get("/ready", server.ready), web.post("/{path:.*}", server.complete)])
        async with TestServer(app) as listening, asyncio.timeout(30):
            with Results(output) as results:
                batch = sender.Sender(f"127.0.0.1:{listening.port}", CallerAccess(), 16)
                await batch.send(read_entries(source, "model"), results)

    def answer(prompts, outage_probes=40):
        """Return the server, and the error of each line that has one."""
        with source.open("w") as file:
            for number, prompt in enumerate(prompts):
                line = {"custom_id": number, "url": "/v1/completions", "body": {"prompt": prompt}}
                print(json.dumps(line), file=file)
        asyncio.run(send(server := FragileServer(outage_probes)))
        records = [json.loads(line) for line in output.read_text().splitlines()]
        assert len(records) == len(prompts)
        return server, {each["custom_id"]: each["error"] for each in records if each["error"]}

    return answer


@pytest.mark.parametrize("outage_probes", [0, 40])
def test_only_the_lines_that_crash_the_server_get_an_error(answer, outage_probes):
    prompts = ["fine"] * 40
    prompts[3] = prompts[9] = "crash"

    server, errors = answer(prompts, outage_probes)

    assert list(errors) == [3, 9]
    assert errors[3]["code"] == "server_error"
    assert errors[3]["message"].startswith("Line 4: the server went down 5 times")
    assert server.crashes <= 2 * 5


def test_outages_and_temporary_errors_cost_no_line_its_reply(answer):
    _, errors = answer(["fine"] * 9 + ["crash 3", "429 20", "408 1"] + ["fine"] * 9)
    assert errors == {}


def test_errors_that_last_are_recorded(answer):
    assert answer(["408", "503", "plain"])[1] == {
        0: {"code": "408", "message": "Line 1: No."},
        1: {"code": "503", "message": "Line 2: No."},
        2: {"code": "server_error", "message": "Line 3: Server got itself in trouble"},
    }


def test_a_line_that_keeps_killing_the_workers_gets_an_error(answer):
    server, errors = answer(["fine", "kill-workers", "fine"])
    assert (list(errors), server.tries["kill-workers"]) == ([1], 5)
