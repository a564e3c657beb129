"""Starting the private Ray, and which GPU each worker gets."""

import json
import os
import subprocess
import sys

import pytest

from phasesplit.core.errors import StartupError
from phasesplit_app.cluster.resources import cluster_resources, embedded_resources

START_RAY = """
from phasesplit_app.cluster.embedded import embedded_ray

with embedded_ray(actors=1):
    pass
"""
ASK_RAY = """
import json, os, time
from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster.embedded import embedded_ray
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.resources import embedded_resources

def own(actor):
    engine = actor._config.engine
    return os.environ["CUDA_VISIBLE_DEVICES"], engine.device, engine.memory_share

with embedded_ray(actors=3) as gpus:
    import ray
    from phasesplit_app.cluster.actors import WorkerActor, spawn

    for workers in (2, 3):
        resources = embedded_resources(workers, gpus, "auto")
        config = ActorConfig("", "", EngineSettings(), None)
        actors = [spawn(WorkerActor, each, config) for each in resources]
        print(json.dumps(ray.get([actor.__ray_call__.remote(own) for actor in actors])))
        for actor in actors:
            ray.kill(actor)
        while ray.available_resources().get("GPU", 0) < gpus:
            time.sleep(0.1)
"""


@pytest.mark.slow
def test_ray_gives_each_worker_its_own_gpu_and_shares_only_when_it_must():
    pretend = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "5,7"}
    output = subprocess.check_output([sys.executable, "-c", ASK_RAY], env=os.environ | pretend)
    two, (first, second, third) = map(json.loads, output.splitlines())
    assert sorted(two) == [["5", "cuda", 1.0], ["7", "cuda", 1.0]]
    assert first == second
    assert ({first[0], third[0]}, first[2], third[2]) == ({"5", "7"}, 0.5, 1.0)


def test_the_first_start_prints_nothing_about_a_token_and_keeps_it_private(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", START_RAY]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "token" not in (result.stdout + result.stderr).lower()
    token = tmp_path / "phasesplit/ray-home/.ray/auth_token"
    assert (token.stat().st_mode & 0o777, token.stat().st_size) == (0o600, 64)


@pytest.mark.parametrize("gpus", range(1, 9))
@pytest.mark.parametrize("workers", [1, 2, 3, 5, 6, 7, 12])
def test_resources_fit_the_gpus_and_leave_none_idle_while_another_is_shared(workers, gpus):
    resources = embedded_resources(workers, gpus, "auto")
    assert len(resources) == workers
    assert min(workers, gpus) - 1 < sum(each.gpus for each in resources) <= gpus


def test_without_gpus_auto_is_the_cpu_and_cuda_is_an_error():
    assert {(each.device, each.gpus) for each in embedded_resources(2, 0, "auto")} == {("cpu", 0)}
    assert {(each.device, each.gpus) for each in embedded_resources(2, 4, "cpu")} == {("cpu", 0)}
    with pytest.raises(StartupError, match="driver"):
        embedded_resources(2, 0, "cuda")


@pytest.mark.parametrize("head", [{"CPU": 4}, {"CPU": 4, "GPU": 8}])
def test_on_a_cluster_the_device_depends_on_the_pool_and_not_the_head(head):
    nodes = [head, {"prefill": 1, "GPU": 1}, {"decode": 1, "CPU": 8}]
    resources = [cluster_resources(marker, nodes, "auto") for marker in ("prefill", "decode")]
    assert [(each.device, each.gpus) for each in resources] == [("cuda", 1), ("cpu", 0)]
