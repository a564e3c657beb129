"""Workers that are found by DNS, and workers that stop gracefully. DNS is a stub."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from phasesplit.core.errors import StartupError
from phasesplit.rpc.credentials import (
    WORKER_TLS_NAME,
    WorkerAccess,
    read_authority,
    read_identity,
)
from phasesplit_app.cli.servers.standalone import parse_workers
from phasesplit_app.worker import Worker, start_engine
from router.scheduling.worker_state import Role
from router.workers.connection import WorkerConnection
from router.workers.discovery import DiscoveryState, WorkerDiscovery
from router.workers.spec import WorkerSpec
from tests.cluster.stub_resolver import StubResolver
from tests.support.certificates import needs_openssl, write_certificate
from tests.support.cluster import FixedSplit, Gate, event_loop, eventually, run
from tests.support.models.checkpoints import random_prompt

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
PROMPT = random_prompt(20, 1)


class DnsCluster(FixedSplit):
    """Starts with no workers. Each has an address of its own, and all have one port, as pods do."""

    def __init__(self, model, **settings):
        super().__init__(model, prefill=0, decode=0, **settings)
        self.port = 0

    def start_worker(self, host):
        engine = start_engine(self.model, self.settings)

        async def start():
            worker = Worker(engine, host, self.port, self.access)
            self._tasks[host] = asyncio.create_task(worker.run())
            return worker

        worker = self.workers[host] = run(start())
        self.gates[host], self.port = Gate(worker), worker.port

    def discover(self):
        flags = {role: [f"dns+{role}.test:{self.port}"] for role in (Role.PREFILL, Role.DECODE)}

        async def start():
            found = WorkerDiscovery(self.router.registry, parse_workers(flags), DiscoveryState())
            self._tasks = {"discovery": asyncio.create_task(found.run()), **self._tasks}

        run(start())

    def states(self):
        workers = run(self._status()).workers
        return {each.name.removesuffix(f":{self.port}"): each.state for each in workers}

    def wait_for(self, *ready, draining=()):
        expected = dict.fromkeys(ready, "ready") | dict.fromkeys(draining, "draining")
        eventually(lambda: self.states() == expected)


@pytest.fixture
def dns(tmp_path, monkeypatch):
    resolver = StubResolver(tmp_path)
    resolver.use_here(monkeypatch)
    monkeypatch.setattr("router.workers.discovery.LOOK_UP_EVERY_S", 0.02)
    monkeypatch.setattr("router.workers.discovery._UPDATE_EVERY_S", 0.02)
    return resolver


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.fixture(scope="module")
def expected_ids(tiny):
    return tiny.greedy(PROMPT, GREEDY["max_tokens"])


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def start_held_request(cluster, pool, host):
    """Return the future of a reply, once the decode worker at `host` is holding it."""
    cluster.gates[host].close()
    reply = pool.submit(cluster.client.generate, PROMPT, **GREEDY)
    eventually(lambda: cluster.gates[host].waiting)
    return reply


def test_workers_come_and_go_with_the_answers(tiny, dns, pool, expected_ids, caplog):
    prefill, old, new = "prefill-127.0.0.2", "decode-127.0.0.3", "decode-127.0.0.4"
    with DnsCluster(tiny) as cluster:
        for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
            cluster.start_worker(host)
        cluster.discover()
        eventually(lambda: "Cannot look up decode.test" in caplog.text)
        dns.answer("prefill.test", "127.0.0.2", "::1", "127.0.0.2")  # Dual-stack, and repeated.
        dns.answer("decode.test", "127.0.0.3")
        cluster.wait_for(prefill, old)

        dns.answer("decode.test")
        eventually(lambda: "Keeping its last" in caplog.text)
        assert cluster.client.generate(PROMPT, **GREEDY).token_ids == expected_ids
        assert not any(each.is_leaving for each in cluster.router.registry.connections.values())

        # Nothing listens at the only address that is listed, so the unlisted worker is kept.
        dns.answer("decode.test", "127.0.0.5")
        eventually(lambda: "decode-127.0.0.5" in cluster.states())
        reply = start_held_request(cluster, pool, "127.0.0.3")

        dns.answer("decode.test", "127.0.0.4")
        cluster.wait_for(prefill, new, draining=[old])
        cluster.gates["127.0.0.3"].open()
        assert (reply.result().token_ids, reply.result().route.recoveries) == (expected_ids, 0)
        cluster.wait_for(prefill, new)

        dns.answer("decode.test", "127.0.0.3", "127.0.0.4")
        cluster.wait_for(prefill, old, new)
        assert caplog.text.count("Cannot look up decode.test") == 2  # Once for each outage.


@needs_openssl
@pytest.mark.skipif(not has_ipv6(), reason="IPv6 is off")
def test_kv_is_fetched_over_tls_from_an_ipv6_address(tiny, dns, tmp_path, expected_ids):
    certificate, key = write_certificate(tmp_path, WORKER_TLS_NAME)
    identity = read_identity(certificate, key, "--worker-tls")
    access = WorkerAccess(("secret",), identity, read_authority(certificate))
    dns.answer("prefill.test", "::1")
    dns.answer("decode.test", "127.0.0.3")
    with DnsCluster(tiny, workers=access) as cluster:
        cluster.start_worker("::1")
        cluster.start_worker("127.0.0.3")
        cluster.discover()
        cluster.wait_for("prefill-[::1]", "decode-127.0.0.3")
        reply = cluster.client.generate(PROMPT, **GREEDY)
    assert (reply.token_ids, reply.route.recoveries) == (expected_ids, 0)
    assert reply.route.prefill_worker == f"prefill-[::1]:{cluster.port}"


def test_a_hung_look_up_holds_up_neither_other_names_nor_the_exit(tiny, dns, monkeypatch):
    stub, released = socket.getaddrinfo, threading.Event()

    def hang_on_prefill(host, *arguments, **options):
        if host == "prefill.test":
            assert threading.current_thread().daemon
            released.wait()
        return stub(host, *arguments, **options)

    monkeypatch.setattr("socket.getaddrinfo", hang_on_prefill)
    dns.answer("decode.test", "127.0.0.3")
    with DnsCluster(tiny) as cluster:
        cluster.start_worker("127.0.0.3")
        cluster.discover()
        cluster.wait_for("decode-127.0.0.3")
    released.set()


def test_a_dead_worker_is_removed_even_if_grpc_swallows_the_cancellation(monkeypatch):
    async def fail_when_cancelled(*_):
        connecting.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None, "refused")

    async def remove():
        spec = WorkerSpec("decode-0", Role.DECODE, f"127.0.0.1:{unused.getsockname()[1]}")
        connection = WorkerConnection(spec, None, WorkerAccess(), None)
        await connecting.wait()
        async with asyncio.timeout(30):
            await connection.close()

    connecting = asyncio.Event()
    monkeypatch.setattr(WorkerConnection, "_run_link", fail_when_cancelled)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run(remove())


def test_plain_addresses_keep_their_names_and_are_not_looked_up():
    decode = ["localhost:1,dns+pool.example.:2", "[::1]:3 dns:///grpc.example:4"]
    sources = parse_workers({Role.PREFILL: ["dns+pool:5"], Role.DECODE: decode, Role.MIXED: None})
    assert [(each.name, each.address) for each in sources.fixed] == [
        ("decode-0", "localhost:1"),
        ("decode-1", "[::1]:3"),
        ("decode-2", "dns:///grpc.example:4"),
    ]
    assert sources.dns_pools == [("prefill", "pool", 5), ("decode", "pool.example.", 2)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("dns+pool", r"is dns\+NAME:PORT, not 'dns\+pool'"),
        ("dns+pool:70000", r"is dns\+NAME:PORT"),
        ("dns+:1", "'' in .* is not a DNS name"),
        ("dns+a..b:1", "'a..b' in .* is not a DNS name"),
        ("dns+[::1]:1", "is not a DNS name"),
        (f"dns+{'a' * 64}:1", "1 to 63 letters"),
        ("dns+pool:1,dns+pool:1", "listed twice"),
    ],
)
def test_a_bad_name_is_refused_at_start_up(value, message):
    with pytest.raises(StartupError, match=message):
        parse_workers({Role.MIXED: [value]})


def test_a_stopping_worker_is_drained_and_the_last_one_serves_until_idle(tiny, pool, expected_ids):
    def stop(name, timeout_s=600):
        finishing = cluster.workers[name].finish_requests(timeout_s)
        return asyncio.run_coroutine_threadsafe(finishing, event_loop())

    def probe(name):
        with grpc.insecure_channel(cluster.specs[name].address) as channel:  # With no secret.
            return HealthStub(channel).Check(HealthCheckRequest()).status

    with FixedSplit(tiny, workers=WorkerAccess(("secret",))) as cluster:
        first = start_held_request(cluster, pool, "decode-0")
        assert probe("decode-0") == HealthCheckResponse.SERVING
        stopped = stop("decode-0")
        eventually(lambda: cluster.router.registry.connections["decode-0"].is_leaving)
        assert probe("decode-0") == HealthCheckResponse.NOT_SERVING
        second = pool.submit(cluster.client.generate, PROMPT, **GREEDY)
        eventually(lambda: cluster.state_of("decode-0").running == 2)
        stop("decode-0", timeout_s=0.01).result()  # The timeout ends the wait.

        cluster.add_worker("decode-1")
        eventually(lambda: cluster.state_of("decode-0").state == "draining")
        assert cluster.client.generate(PROMPT, **GREEDY).route.decode_worker == "decode-1"
        assert not stopped.done()
        cluster.gates["decode-0"].open()
        stopped.result(30)
        port = cluster.workers["decode-0"].port
        cluster.stop("decode-0")
        for reply in (first.result(), second.result()):
            assert (reply.token_ids, reply.route.recoveries) == (expected_ids, 0)

        stop("decode-1").result(30)  # It is the last decode worker, and idle.
        cluster.stop("decode-1")
        cluster.add_worker("decode-0", port=port)
        assert cluster.client.generate(PROMPT, **GREEDY).route.decode_worker == "decode-0"
