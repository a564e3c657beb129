"""Autoscaling and rolling restarts of a real `serve` on its own Ray, under load."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from phasesplit import Client
from tests.support.cluster import eventually
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import Server, assert_short_error, command_line, is_alive, phasesplit
from tests.support.ray_cluster import GREEDY, steady_load

FLAGS = ("--port", 0, "--http-port", 0, "--device", "cpu", "--dtype", "float32")
FLAGS += ("--no-log-requests",)


def ready_workers(client):
    return {each.name: each.pid for each in client.status().workers if each.state == "ready"}


def slowly(condition, timeout_s=150):
    """`eventually`, without taking the CPU from the server."""
    pause = threading.Event()
    return eventually(lambda: condition() or pause.wait(0.25), timeout_s)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("frontends", [0, 1])
def test_pools_grow_and_shrink_under_load_through_a_router_restart(tiny, frontends):
    # A KV pool that holds only three of the long requests makes the queue grow on any machine.
    serve = ("serve", tiny, *FLAGS, "--frontends", frontends, "--kv-cache-tokens", 1024)
    serve += ("--max-prefill", 2, "--max-decode", 2, "--autoscale-window", 4)
    prompts = [random_prompt(length) for length in range(200, 216)]
    expected = [tiny.greedy(prompt, 60) for prompt in prompts]
    stop = threading.Event()

    def keep_asking(index):
        for served in range(20_000):
            if stop.is_set():
                return served
            reply = client.generate(prompts[index], max_tokens=60, **GREEDY)
            assert reply.token_ids == expected[index]
        pytest.fail("the load ran out before the test was over")

    with Server(*serve) as server, Client(server.address, resume_for=120) as client:
        with steady_load(client, tiny, pause_s=2), ThreadPoolExecutor(len(prompts)) as callers:
            heavy = callers.map(keep_asking, range(len(prompts)))
            try:
                slowly(lambda: len(ready_workers(client)) == 4)
            finally:
                stop.set()
            assert min(heavy) > 0
            grown = [psutil.Process(pid) for pid in ready_workers(client).values()]
            [router] = (p for p in server.family() if "RouterActor" in command_line(p))
            router.kill()
            slowly(lambda: "is up again" in server.log)
            slowly(lambda: phasesplit("status", "--address", server.address).returncode == 0)
            slowly(lambda: len(client.status().workers) == 2)
        assert set(ready_workers(client)) == {"prefill-0", "decode-0"}
        eventually(lambda: sum(map(is_alive, grown)) == 2)
        assert re.search(r"Autoscaling \w+ from 1 to 2.*workers busy", server.log)
        assert re.search(r"Autoscaling \w+ from 2 to 1.*workers busy", server.log)
        # A pool may shrink just as the router is killed. Its worker then has nothing to drain.
        assert "which will then stop" in server.log
        eventually(lambda: server.log.count("has left") == 2)

        # `scale` sets a minimum, which no lack of traffic undoes.
        result = phasesplit("scale", "--decode", 2, "--address", server.address)
        assert result.stdout == "1 prefill, 2 decode\n"
        assert [pool.min_size for pool in client.status().pools] == [1, 2, 0]
        assert "Traceback" not in server.log


@pytest.mark.timeout(600)
@pytest.mark.parametrize("frontends", [0, 1])
def test_a_rolling_restart_under_steady_load_fails_no_request(tiny, tmp_path, frontends):
    model = shutil.copytree(str(tiny), tmp_path / "model")
    with Server("serve", model, *FLAGS, "--frontends", frontends) as server:
        with Client(server.address, resume_for=0) as client:
            before = [psutil.Process(pid) for pid in ready_workers(client).values()]
            with steady_load(client, tiny) as used:
                result = phasesplit("restart", "--address", server.address)
                assert result.stdout == "Restarted 2 workers.\n", result.stderr
                assert set(after := ready_workers(client)) == {"prefill-1", "decode-1"}
                eventually(lambda: "decode-1" in used and not any(map(is_alive, before)))

                (model / "model.safetensors").unlink()
                result = phasesplit("restart", "--address", server.address)
                assert_short_error(result, "was to replace prefill-1, failed: .*model.safetensors")
                eventually(lambda: len(client.status().workers) == 2)
                assert ready_workers(client) == after
        assert server.log.index("decode-1 is up") < server.log.index("Draining decode-0")


def test_a_maximum_below_the_starting_size_is_refused(tiny):
    result = phasesplit("serve", tiny, "--decode", 3, "--max-decode", 2)
    assert_short_error(result, "--max-decode is 2. It must be at least --decode, which is 3")
