"""One short run on a real Ray cluster. The long ones are in tests/operations."""

import os

import psutil
import pytest

from phasesplit import Client
from tests.support.processes import Server
from tests.support.ray_cluster import GREEDY, running_ray_cluster

pytestmark = pytest.mark.slow


def test_workers_serve_from_their_own_pools_nodes_at_normal_priority(tiny):
    with running_ray_cluster(takes_jobs=False) as cluster:
        assert "RAY_worker_niceness" not in cluster.environment  # As on a user's own cluster.
        serve = ("serve", tiny, "--ray-address", cluster.gcs, "--port", 0, "--http-port", 0)
        serve += ("--device", "cpu", "--dtype", "float32")
        with Server(*serve, env=cluster.environment) as server, Client(server.address) as client:
            assert client.generate([5], max_tokens=9, **GREEDY).token_ids == tiny.greedy([5], 9)
            workers = {each.pool: psutil.Process(each.pid) for each in client.status().workers}
            assert list(map(cluster.node_of, workers.values())) == list(workers)
            assert {each.nice() for each in (*workers.values(), cluster.router())} == {os.nice(0)}
