"""Runs a real Ray head and two pool nodes on loopback, until its standard input closes.

Start it under `offline_environment()`. It prints the addresses and each pool's node as JSON.
With the argument `jobs`, it also runs the dashboard, which takes job submissions.
"""

import json
import os
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    small = {"object_store_memory": 80 << 20}
    head = {"num_cpus": 0, "num_gpus": 0, "dashboard_port": 0, **small}
    head["include_dashboard"] = "jobs" in sys.argv
    # Any other Ray on this machine holds the usual port, and jobs cannot start without the agent.
    head["dashboard_agent_listen_port"] = 0
    cluster = Cluster(initialize_head=True, head_node_args=head)

    def add_node(pool, gpus):
        # Nodes would otherwise unpack a job's files into one folder. Each empties it first, and so
        # could take the working directory away from another node's actor.
        own = {"resources": {pool: 1}, "runtime_env_dir_name": f"runtime_resources_{pool}"}
        return cluster.add_node(num_cpus=2, num_gpus=gpus, **own, **small)

    try:
        # The GPUs are pretended, so serving on this cluster takes --device cpu.
        nodes = {
            "head": cluster.head_node,
            "prefill": add_node("prefill", gpus=2),
            "decode": add_node("decode", gpus=0),
        }
        raylets = {
            name: node.all_processes["raylet"][0].process.pid for name, node in nodes.items()
        }
        dashboard = f"http://{cluster.head_node.webui_url}"
        print(
            json.dumps({"gcs": cluster.address, "dashboard": dashboard, "raylets": raylets}),
            flush=True,
        )
        sys.stdin.read()
    finally:
        cluster.shutdown()
