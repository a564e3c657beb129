"""Serving on a real Ray head with two pool nodes, through the real `ray job submit`."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time

import grpc
import psutil
import pytest

from phasesplit import Client, Unavailable
from phasesplit.rpc.channels import CHANNEL_OPTIONS
from phasesplit.v1.worker_pb2_grpc import WorkerStub
from tests.support.certificates import write_certificate
from tests.support.cluster import eventually
from tests.support.models.batches import assert_answered, request_lines
from tests.support.models.checkpoints import random_prompt
from tests.support.processes import Server, assert_short_error, is_alive, phasesplit
from tests.support.ray_cluster import GREEDY, running_ray_cluster, steady_load

API_KEY, ADMIN_KEY = "key-for-callers", "key-for-operators"

ASK_FOR_GPUS = """
import asyncio, json, os, sys
from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster import placement
from phasesplit_app.cluster.actors import WorkerActor, spawn
from phasesplit_app.cluster.actor_config import ActorConfig

def own(actor):
    return actor._config.engine.device, os.environ.get("CUDA_VISIBLE_DEVICES") or None

async def main(session_folder):
    cluster = placement.ClusterPlacement("auto", session_folder)
    config = ActorConfig("", "", EngineSettings(), None)
    resources = [await cluster.worker_resources(*worker) for worker in json.loads(sys.argv[2])]
    actors = [spawn(WorkerActor, each, config) for each in resources]
    print(json.dumps([await actor.__ray_call__.remote(own) for actor in actors]))

with placement.connect_to_ray(sys.argv[1]) as session_folder:
    asyncio.run(main(session_folder))
"""


@pytest.fixture(scope="module")
def ray_cluster():
    with running_ray_cluster(takes_jobs=True) as cluster:
        yield cluster


@pytest.mark.timeout(600)
def test_a_job_serves_scales_drains_recovers_and_stops_gracefully(ray_cluster, tiny, tmp_path):
    (tmp_path / "api").write_text(API_KEY)
    (tmp_path / "admin").write_text(ADMIN_KEY)
    worker_cert, worker_key = write_certificate(tmp_path, "phasesplit-worker")
    keys = ("--api-key-file", tmp_path / "api", "--admin-key-file", tmp_path / "admin")
    serve = ("serve", tiny, "--port", 0, "--device", "cpu", "--dtype", "float32", *keys)
    serve += ("--worker-tls-cert", worker_cert, "--worker-tls-key", worker_key)
    serve += ("--policy", "static")  # The default would send a repeated prompt back to its cache.
    long_stop_wait = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "70"}})
    submit = ("--submission-id", "it", "--no-wait", "--runtime-env-json", long_stop_wait)
    ray_cluster.job(
        "submit", *submit, "--working-dir", ".", "--", "python", "-m", "phasesplit_app", *serve
    )
    address = ray_cluster.address_of("it")

    def admin(*arguments):
        return phasesplit(*arguments, "--address", address, *keys[2:])

    with Client(address, api_key=API_KEY, resume_for=200) as client:

        def processes():
            return {each.name: psutil.Process(each.pid) for each in client.status().workers}

        # `serve` was given no cluster secret, and has made one.
        worker = json.loads(admin("status", "--json").stdout)["workers"][0]["address"]
        tls = grpc.ssl_channel_credentials(worker_cert.read_bytes())
        name = [("grpc.ssl_target_name_override", "phasesplit-worker"), *CHANNEL_OPTIONS]
        with grpc.secure_channel(worker, tls, name) as channel:
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                next(WorkerStub(channel).Link(iter(())))

        with steady_load(client, tiny) as used:
            assert admin("scale", "--prefill", 2, "--decode", 2).stdout == "2 prefill, 2 decode\n"
            four = processes()
            for name, process in four.items():
                assert ray_cluster.node_of(process) == name.partition("-")[0]
            eventually(lambda: used == set(four))
            assert admin("drain", "decode-0").returncode == 0
            assert admin("scale", "--prefill", 1, "--decode", 1).stdout == "1 prefill, 1 decode\n"
        assert set(processes()) == {"prefill-0", "decode-1"}
        eventually(lambda: sum(map(is_alive, four.values())) == 2)
        assert_short_error(admin("scale", "--decode", 0), "no worker to decode")

        frozen = [ray_cluster.router(), four["decode-1"]]
        with steady_load(client, tiny):
            for process in frozen:
                process.suspend()
            eventually(lambda: not any(map(is_alive, frozen)), timeout_s=120)

        last = [*processes().values(), ray_cluster.router()]
        decoder = processes()["decode-1"]
        decoder.suspend()
        stream = client.stream([5], max_tokens=50, **GREEDY)
        next(stream)
        ray_cluster.job("stop", "--no-wait", "it")
        time.sleep(5)  # Longer than Ray would wait by default.
        decoder.resume()
        list(stream)
        assert stream.reply.token_ids == tiny.greedy([5], 50)
    eventually(lambda: not any(map(is_alive, last)))
    shown = ray_cluster.job("logs", "it") + ray_cluster.job("list")
    assert "Stopping ..." in shown
    assert not any(word in shown for word in (API_KEY, ADMIN_KEY, "Traceback"))


def test_a_batch_runs_as_a_job(ray_cluster, tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(request_lines(20)))
    batch = ("batch", tiny, "--input", source, "--output", output, "--device", "cpu")

    log = ray_cluster.job(
        "submit",
        "--working-dir",
        ".",
        "--",
        "python",
        "-m",
        "phasesplit_app",
        *batch,
        "--dtype",
        "float32",
    )

    assert "20 of 20 lines done" in log
    assert_answered([json.loads(line) for line in output.read_text().splitlines()], tiny, 20)


def test_a_worker_gets_a_gpu_only_if_its_pool_has_gpus(ray_cluster):
    def devices(*workers):
        program = [sys.executable, "-c", ASK_FOR_GPUS, ray_cluster.gcs, json.dumps(workers)]
        return json.loads(subprocess.check_output(program, env=ray_cluster.environment))

    *prefill, decode = devices(("prefill", 1), ("prefill", 1), ("decode", 1))
    assert (sorted(prefill), decode) == ([["cuda", "0"], ["cuda", "1"]], ["cpu", None])
    [(device, visible)] = devices(("prefill", 2))
    assert (device, sorted(visible.split(","))) == ("cuda", ["0", "1"])


@pytest.mark.timeout(600)
def test_a_job_places_each_group_of_ranks_on_its_pool_and_restarts_it_whole(ray_cluster, tiny):
    serve = ("serve", tiny, "--port", 0, "--device", "cpu", "--dtype", "float32")
    serve += ("--policy", "static", "--tensor-parallel", 2, "--prefill-kv-cache-tokens", 1024)
    submit = ("--submission-id", "ranks", "--no-wait", "--working-dir", ".")
    ray_cluster.job("submit", *submit, "--", "python", "-m", "phasesplit_app", *serve)
    prompt = random_prompt(40)
    with Client(ray_cluster.address_of("ranks")) as client:

        def ranks_of(name):
            [pid] = (each.pid for each in client.status().workers if each.name == name)
            return [leader := psutil.Process(pid), *leader.children()]

        prefill, decode = ranks_of("prefill-0"), ranks_of("decode-0")
        assert list(map(ray_cluster.node_of, prefill + decode)) == 2 * ["prefill"] + 2 * ["decode"]
        blocks = {each.name: each.total_blocks for each in client.status().workers}
        assert blocks["prefill-0"] == 1024 // 16 < blocks["decode-0"]
        decode[1].kill()
        eventually(lambda: not is_alive(decode[0]))
        assert client.generate(prompt, max_tokens=9, **GREEDY).token_ids == tiny.greedy(prompt, 9)
        restarted = ranks_of("decode-0")
        assert len(restarted) == 2
    ray_cluster.job("stop", "ranks")
    eventually(lambda: not any(map(is_alive, prefill + restarted)))


def test_ranks_that_fit_on_no_node_are_refused_at_once(ray_cluster, tiny):
    joined = ("--ray-address", ray_cluster.gcs, "--port", 0, "--prefill-tensor-parallel", 4)
    result = phasesplit("serve", tiny, *joined, env=ray_cluster.environment)
    sizes = "needs 4 GPUs and 4 CPUs on one node .* 'prefill' has 2 GPUs and 2 CPUs"
    assert_short_error(result, f"prefill-0 {sizes}")


def test_a_pool_that_no_node_can_hold_is_reported_and_then_fails(ray_cluster, tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ("serve", tiny, "--ray-address", ray_cluster.gcs, "--decode", 3, "--device", "cpu")
    reason = "no node with the resource 'decode' has 1 CPU free; no autoscaler is adding one"

    def status_shows_reason():
        with contextlib.suppress(Unavailable), Client(f"127.0.0.1:{port}") as client:
            return reason in [worker.detail for worker in client.status().workers]

    # Two runs, since on a busy machine a short timeout would end before the router is up.
    with Server(*serve, "--port", port, "--http-port", 0, env=ray_cluster.environment) as server:
        eventually(lambda: time.sleep(0.2) or status_shows_reason(), timeout_s=150)
        eventually(lambda: re.search(rf"^  decode-\d: {reason}", server.log, re.M))
    result = phasesplit(*serve, "--port", 0, "--startup-timeout", 20, env=ray_cluster.environment)
    assert_short_error(result, f"found no place in 20 s: {reason}.*--startup-timeout")


@pytest.mark.timeout(600)
def test_a_restart_with_no_free_node_drains_each_worker_before_it_replaces_it(ray_cluster, tiny):
    # The decode node has room for these two and no more. The prefill node has room for another.
    serve = ("serve", tiny, "--ray-address", ray_cluster.gcs, "--decode", 2, "--port", 0)
    serve += ("--http-port", 0, "--device", "cpu", "--dtype", "float32", "--no-log-requests")
    with Server(*serve, env=ray_cluster.environment) as server, Client(server.address) as client:
        with steady_load(client, tiny):
            result = phasesplit("restart", "decode-0", "--address", server.address)
        assert result.stdout == "Restarted 1 worker.\n", result.stderr
        assert "Restarting decode-0: it stops first" in server.log
        states = {each.name: each.state for each in client.status().workers}
        assert states == dict.fromkeys(["prefill-0", "decode-1", "decode-3"], "ready")


def test_a_model_folder_that_a_node_lacks_is_reported_with_the_node(ray_cluster, tmp_path):
    joined = ("--ray-address", ray_cluster.gcs, "--port", 0, "--device", "cpu")
    result = phasesplit("serve", tmp_path / "absent", *joined, env=ray_cluster.environment)
    assert_short_error(result, r"on \S+ \(127.0.0.1, node \w{8}\): .*absent is not a folder")
