"""`--log-level` reaches every process of a server."""

import os
import re

from phasesplit import Client
from tests.operations.test_ray_jobs import ray_cluster  # noqa: F401
from tests.support.cluster import eventually
from tests.support.processes import Server


def debug_pids(server):
    return set(map(int, re.findall(r"DEBUG [\w.]+\[(\d+)\]", server.log)))


def test_it_reaches_followers_and_the_routers_children_and_beats_the_variable(tiny):
    variable = {"env": os.environ | {"PHASESPLIT_LOG_LEVEL": "error"}}
    debug = ("--port", 0, "--log-level", "debug")
    with Server("worker", tiny, *debug, "--tensor-parallel", 2, **variable) as worker:
        flags = ("router", tiny, "--mixed", worker.address, "--frontends", 1)
        with Server(*flags, *debug, **variable) as router:
            assert router.address
            for server, processes in ((worker, 2), (router, 3)):
                assert len(debug_pids(server) & {each.pid for each in server.family()}) >= processes
            eventually(lambda: "The SLO is" in router.log)

        with Server(*flags, "--port", 0, **variable) as router, Client(router.address) as client:
            reply = client.generate([5, 6], max_tokens=1)
            eventually(lambda: reply.request_id in router.log)  # The request log has its own flag.
            assert "The SLO is" not in router.log


def test_it_reaches_actors_on_a_cluster_that_was_started_without_it(tiny, ray_cluster):  # noqa: F811
    flags = ("--ray-address", ray_cluster.gcs, "--device", "cpu", "--log-level", "debug")
    with (
        Server("serve", tiny, "--port", 0, *flags, env=ray_cluster.environment) as server,
        Client(server.address) as client,
    ):
        actors = {ray_cluster.router().pid, *(each.pid for each in client.status().workers)}
        eventually(lambda: actors <= debug_pids(server))
