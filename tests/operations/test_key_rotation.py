"""A key is rotated under steady load, on each kind of server, as docs/access.md describes."""

import contextlib
import json
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import psutil
import pytest

from phasesplit import Client
from tests.monitoring.collector import Collector, attributes
from tests.support.cluster import eventually
from tests.support.processes import Server

OPTIONS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
PROMPT = [5, 6, 7]
SETTINGS = "name=search rpm=100000 tpm=10000000"
MAX_LOAD_S = 120
PROPAGATION_S = 1.0
"""The front ends get new keys up to half a second apart."""


def post(server, key, **fields):
    """On a new connection, so that calls reach every front end."""
    body = json.dumps({"prompt": PROMPT, **OPTIONS, **fields})
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        return response.status, response.read()


class Load:
    """Two streams on each API, one after another, with whichever key is current."""

    def __init__(self, server, key, expected_ids):
        self.key, self.results, self._stop = key, [], threading.Event()
        self.is_stopped = self._stop.is_set
        self._server, self._expected_ids = server, expected_ids

    def _over_http(self, key):
        status, body = post(self._server, key, stream=True)
        return status == 200 and b'"error"' not in body and body.endswith(b"[DONE]\n\n")

    def _over_grpc(self, key):
        with Client(self._server.address, api_key=key, resume_for=0) as client:
            return client.generate(PROMPT, **OPTIONS).token_ids == self._expected_ids

    def _repeat(self, call):
        deadline_s = time.monotonic() + MAX_LOAD_S
        while not self._stop.wait(0.02) and time.monotonic() < deadline_s:
            self.results.append((key := self.key, call(key)))

    def wait_for_calls(self, count=25):
        wanted = len(self.results) + count
        eventually(lambda: len(self.results) >= wanted, 60)

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(4) as pool:
            loops = [pool.submit(self._repeat, c) for c in [self._over_http, self._over_grpc] * 2]
            try:
                yield self
            finally:
                self._stop.set()
        for each in loops:
            each.result()


@contextlib.contextmanager
def start(command, tiny, *flags):
    engine = ("--dtype", "float32", "--kv-cache-tokens", 4096, "--threads", 1)
    with contextlib.ExitStack() as stack:
        pools = ("--prefill", 0, "--decode", 0, "--mixed", 1, *engine)
        if command == "router":
            worker = stack.enter_context(Server("worker", tiny, "--port", 0, *engine))
            pools = ("--mixed", worker.address)
        server = stack.enter_context(Server(command, tiny, "--port", 0, *pools, *flags))
        assert server.address
        yield server


def listeners(server):
    port = int(server.url.rpartition(":")[2])
    for process in server.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            if any(each.status == "LISTEN" and each.laddr.port == port for each in sockets):
                yield process


def status_or_none(server, key):
    with contextlib.suppress(OSError):
        return post(server, key)[0]
    time.sleep(0.2)


@pytest.mark.parametrize("frontends", [0, 2])
@pytest.mark.parametrize("command", ["router", "serve"])
def test_a_rotation_fails_no_request_and_outlasts_a_restart(tiny, tmp_path, command, frontends):
    old, new, few = (secrets.token_hex() for _ in range(3))
    path = tmp_path / "keys"

    def write(keys):
        (tmp_path / "next").write_text(f"{keys} {SETTINGS}\n{few} name=few rpm=3\n")
        (tmp_path / "next").replace(path)

    def wait_for(line, times=1):
        eventually(lambda: server.log.count(line) == times)
        time.sleep(PROPAGATION_S)
        if not load.is_stopped():
            load.wait_for_calls()

    write(old)
    flags = ("--api-key-file", path, "--frontends", frontends, "--otlp-traces-endpoint")
    with Collector() as collector, start(command, tiny, *flags, collector.grpc_address) as server:
        with Load(server, old, tiny.greedy(PROMPT, OPTIONS["max_tokens"])).running() as load:
            load.wait_for_calls()
            assert post(server, new)[0] == 401
            write(f"{old},{new}")
            wait_for("Reloaded the keys: 1 added, 0 removed")
            load.key = new
            path.write_text(new[:20])
            wait_for("The keys were not reloaded")
            write(new)
            wait_for("Reloaded the keys: 0 added, 1 removed")
            assert {post(server, old)[0] for _ in range(12)} == {401}
        results = Counter(load.results)
        assert results.keys() == {(old, True), (new, True)}
        print(f"{results[old, True]} calls with the old key, and {results[new, True]} with the new")
        assert Counter(post(server, few)[0] for _ in range(12)) == {200: 3, 429: 9}

        if frontends or command == "serve":  # Otherwise nothing restarts the process.
            path.unlink()
            wait_for("The keys were not reloaded", times=2)
            for process in list(listeners(server)):
                process.kill()
            # A restarted process never takes the old key, nor refuses the new.
            assert eventually(lambda: status_or_none(server, old), 120) == 401
            eventually(lambda: server.log.count("is up again") >= max(1, frontends), 120)
            eventually(lambda: {post(server, new)[0] for _ in range(12)} == {200}, 120)
            assert {post(server, old)[0] for _ in range(12)} == {401}

        last_id = json.loads(post(server, new)[1])["id"].removeprefix("cmpl-")
        server.process.terminate()
        server.process.wait(60)
        assert last_id in {attributes(each).get("gen_ai.request.id") for each in collector.spans}
        assert '"key": "search"' in server.log
        assert "Traceback" not in server.log
        assert not any(key in server.log for key in (old, new, few))
