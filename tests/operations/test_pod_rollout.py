"""What Kubernetes does to the workers in a rollout, with real processes and a stub for DNS."""

import contextlib
import signal
from urllib.request import urlopen

import pytest

from phasesplit import Client
from tests.cluster.stub_resolver import StubResolver
from tests.deploy.programs import free_ports
from tests.operations.steady_callers import MODEL_NAME, SteadyCallers, expected_text
from tests.support.cluster import eventually
from tests.support.processes import Server


@pytest.mark.parametrize("frontends", [0, 2])
def test_replacing_every_worker_under_steady_load_recomputes_nothing(tiny, tmp_path, frontends):
    dns, (port,) = StubResolver(tmp_path), free_ports(1)
    hosts = {"prefill": ("127.0.0.2", "127.0.0.3"), "decode": ("127.0.0.4", "127.0.0.5")}

    def start_worker(host):
        flags = ("--dtype", "float32", "--kv-cache-tokens", 4096, "--threads", 1)
        return stack.enter_context(Server("worker", tiny, "--host", host, "--port", port, *flags))

    def states():
        return {each.name: each.state for each in client.status().workers}

    with contextlib.ExitStack() as stack:
        workers = {host: start_worker(host) for pair in hosts.values() for host in pair}
        flags = [f"--{role}=dns+{role}.test:{port}" for role in hosts]
        flags += ["--port", 0, "--frontends", frontends, "--served-model-name", MODEL_NAME]
        router = stack.enter_context(Server("router", tiny, *flags, env=dns.environment))
        assert all(each.address for each in workers.values())
        for role, (old, _) in hosts.items():
            dns.answer(f"{role}.test", old)
        client = stack.enter_context(Client(router.address))
        with SteadyCallers(router.address, router.url.removeprefix("http://")) as load:
            for role, (old, new) in hosts.items():
                dns.answer(f"{role}.test", old, new)
                name = f"{role}-{new}:{port}"
                eventually(lambda name=name: states().get(name) == "ready")
                load.wait_for_more()
                # DNS is cached, so it goes on listing a pod that has had SIGTERM.
                workers[old].process.send_signal(signal.SIGTERM)
                assert workers[old].process.wait(50) == 0
                dns.answer(f"{role}.test", new)
                load.wait_for_more()
        remaining = {f"{role}-{new}:{port}": "ready" for role, (_, new) in hosts.items()}
        eventually(lambda: states() == remaining)
        with urlopen(f"{router.url}/metrics") as metrics:
            assert b"\nphasesplit_recoveries_total 0.0\n" in metrics.read()
        for each in (router, *workers.values()):
            assert "Traceback" not in each.log, each.log
    assert {each.text for each in load.outcomes} == {expected_text(tiny)}
    print(f"{len(load.outcomes)} requests, and none failed")
