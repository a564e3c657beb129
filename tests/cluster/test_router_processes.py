"""`--frontends 2` as real processes, which are killed under load."""

import http.client
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest

from phasesplit import Client
from phasesplit.v1.admin_pb2 import DrainRequest
from phasesplit.v1.admin_pb2_grpc import AdminStub
from tests.cluster.stub_resolver import StubResolver
from tests.support.cluster import Cluster, eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import Server, assert_short_error, command_line, is_alive, phasesplit
from tests.support.recovery import LETTERS, PENALTIES

pytestmark = pytest.mark.slow

OPTIONS = [
    {"temperature": 0},
    {"logit_bias": LETTERS, **PENALTIES},
    {"logprobs": 2},
    {"n": 2},
]


class Stream:
    """A streamed completion on a connection of its own. The call is accepted on return."""

    def __init__(self, server, index, max_tokens=48):
        body = {"prompt": random_prompt(8, index), "seed": index, "max_tokens": max_tokens}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        self._connection.request("POST", "/v1/completions", json.dumps(body | OPTIONS[index % 4]))
        self.port = self._connection.sock.getsockname()[1]
        self._response = self._connection.getresponse()
        assert self._response.status == 200
        self.events = []

    def read(self):
        """All that the caller can see, apart from how the text was cut into events."""
        with self._response:
            for line in self._response:
                if line.startswith(b"data: "):
                    self.events.append(line.removeprefix(b"data: ").strip())
        self._connection.close()
        if self.events[-1:] != [b"[DONE]"]:
            return None
        *chunks, last = map(json.loads, self.events[:-1])
        texts, logprobs, reasons = {}, [], {}
        for (choice,) in (chunk["choices"] for chunk in chunks):
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
            logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
            reasons[choice["index"]] = choice["finish_reason"]
        return texts, logprobs, reasons, last["usage"]


@pytest.fixture(autouse=True)
def _patient_with_bursts(monkeypatch):
    """Three workers share one GIL here, so on a busy host 100 hand-offs take seconds to begin."""
    monkeypatch.setattr("decode_worker.receiver.STALL_AFTER_S", 120)


@pytest.fixture(scope="module")
def workers(tiny):
    """They run in this process, so that a test can hold their steps."""
    with Cluster(tiny, prefill=1, decode=2, kv_cache_tokens=16_384) as cluster:
        cluster.stop("router")
        yield cluster


@pytest.fixture(scope="module")
def dns(tmp_path_factory):
    return StubResolver(tmp_path_factory.mktemp("dns"))


@pytest.fixture(scope="module")
def router(workers, tiny, dns):
    """It finds the prefill worker by DNS, and is given the decode workers' addresses."""
    dns.answer("prefill.test", "127.0.0.1")
    pools = ["--prefill", f"dns+prefill.test:{workers.workers['prefill-0'].port}"]
    pools += ["--decode", ",".join(workers.specs[f"decode-{index}"].address for index in (0, 1))]
    flags = ("--port", 0, "--frontends", 2, "--policy", "static")
    with Server("router", tiny, *flags, *pools, env=dns.environment) as server:
        assert server.address
        yield server


def child(router, name):
    children = psutil.Process(router.process.pid).children()
    return next(each for each in children if command_line(each).endswith(f" {name}"))


def hold_decoding(workers, is_held=True):
    """While it is held, each stream gets its first token from the prefill worker, and no more."""
    for name in ("decode-0", "decode-1"):
        (workers.gates[name].close if is_held else workers.gates[name].open)()


def running(workers):
    return sum(len(each.engine.scheduler.sequences) for each in workers.workers.values())


def test_killing_the_scheduler_under_100_http_streams_changes_none_of_them(router, workers, dns):
    dns.answer("prefill.test")  # The new scheduler has to use the old one's last answer.
    undisturbed = [each.read() for each in [Stream(router, index) for index in range(100)]]
    assert all(undisturbed)
    with grpc.insecure_channel(router.address) as channel:
        AdminStub(channel).Drain(DrainRequest(worker="decode-1"))
    hold_decoding(workers)
    streams, gate = [Stream(router, index) for index in range(100)], workers.gates["decode-0"]
    engine = workers.workers["decode-0"].engine
    with ThreadPoolExecutor(100) as pool, pytest.MonkeyPatch.context() as patch, ExitStack() as end:
        # Otherwise, after a failure, the pool would wait for ever for streams that are held.
        end.callback(hold_decoding, workers, False)
        end.callback(patch.undo)
        end.callback(
            lambda: print(*(line for line in router.log.splitlines() if line[:1] != "{"), sep="\n")
        )
        replies = [pool.submit(each.read) for each in streams]
        eventually(lambda: all(each.events for each in streams))
        # Go on to the middle of the replies, where the tokens travel packed.
        launch, steps = engine.runner.launch, iter(range(24))

        def counting_launch(*arguments):
            if next(steps, None) is None:
                gate.close()
            return launch(*arguments)

        patch.setattr(engine.runner, "launch", counting_launch)
        gate.open()
        eventually(lambda: not steps.__length_hint__() and gate.waiting)
        assert not any(each.done() for each in replies)
        child(router, "scheduler").kill()
        patch.undo()
        hold_decoding(workers, False)
        assert [each.result() for each in replies] == undisturbed
    with Client(router.address) as client:
        assert {each.name: each.state for each in client.status().workers} == {
            f"prefill-{workers.specs['prefill-0'].address}": "ready",
            "decode-0": "ready",
            "decode-1": "drained",
        }


def test_a_killed_front_end_costs_only_its_own_connections_and_is_restarted(router, workers):
    eventually(lambda: not running(workers))
    hold_decoding(workers)
    streams = [Stream(router, 4 * index, max_tokens=20) for index in range(40)]
    victim = child(router, "frontend-0")
    its_ports = {each.raddr.port for each in victim.net_connections("tcp") if each.raddr}
    is_lost = [each.port in its_ports for each in streams]
    assert 4 <= sum(is_lost) <= 36  # A fair coin fails this once in 50 million runs.
    victim.kill()
    with Client(router.address) as client:
        eventually(lambda: f"Requests to cancel: {sum(is_lost)}." in router.log)
        hold_decoding(workers, False)
        assert [each.read() is None for each in streams] == is_lost
        eventually(lambda: not running(workers) and not client.status().queued)
    eventually(lambda: "frontend-0 is up again" in router.log, timeout_s=120)


def test_a_second_server_cannot_share_the_ports(router, tiny):
    port = router.address.rpartition(":")[2]
    second = ("router", tiny, "--mixed", "127.0.0.1:9", "--frontends", 2, "--http-port", 0)
    assert_short_error(phasesplit(*second, "--port", port), f"{port}.*in use")


def test_sigterm_lets_streams_finish_and_leaves_nothing_behind(router, workers):
    hold_decoding(workers)
    streams, family = [Stream(router, index, max_tokens=20) for index in range(8)], router.family()
    sockets = child(router, "scheduler").net_connections("unix")
    folder = Path(next(each.laddr for each in sockets if each.laddr)).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    router.process.send_signal(signal.SIGTERM)
    eventually(lambda: "Waiting for running requests" in router.log)
    hold_decoding(workers, False)
    assert all(each.read() for each in streams)
    assert router.process.wait() == 0
    eventually(lambda: not any(map(is_alive, family)))
    assert (folder.exists(), "Traceback" in router.log) == (False, False)


def test_under_ray_they_are_actors_that_are_restarted(tiny):
    def actors(kind):
        return [each for each in filter(is_alive, server.family()) if kind in each.name()]

    flags = ("--prefill", 0, "--decode", 0, "--mixed", 1, "--frontends", 2, "--dtype", "float32")
    with Server("serve", tiny, "--port", 0, *flags) as server:
        with Client(server.address) as client:
            worker = psutil.Process(client.status().workers[0].pid)
        undisturbed = Stream(server, 1).read()
        worker.suspend()
        stream = Stream(server, 1)
        (scheduler,), front_ends = actors("ray::Router"), actors("ray::FrontEnd")
        scheduler.kill()
        worker.resume()
        assert stream.read() == undisturbed
        assert len(front_ends) == 2
        front_ends[0].kill()
        eventually(lambda: re.search(r"frontend-\d is up again", server.log), timeout_s=120)
        assert "Traceback" not in server.log
