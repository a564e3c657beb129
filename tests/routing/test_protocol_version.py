"""A router and a worker of different releases refuse each other."""

import grpc
import pytest

from phasesplit.v1.worker_pb2 import Commands
from phasesplit.v1.worker_pb2_grpc import WorkerStub
from tests.support.cluster import Cluster, eventually


def test_a_router_refuses_a_worker_that_sends_no_version(tiny, monkeypatch):
    monkeypatch.setattr("phasesplit_app.worker.PROTOCOL_VERSION", 0)
    with Cluster(tiny, 0, 0, 0) as cluster:
        cluster.add_worker("mixed-0")
        eventually(lambda: cluster.state_of("mixed-0").state == "refused")
        assert "worker's protocol version is 0" in cluster.state_of("mixed-0").detail


def test_a_router_that_sends_no_version_cannot_take_a_worker_over(tiny):
    with Cluster(tiny, 0, 0, 1) as cluster:
        linked = cluster.dispatcher.cluster.workers["mixed-0"]
        with grpc.insecure_channel(f"127.0.0.1:{cluster.workers['mixed-0'].port}") as channel:
            with pytest.raises(grpc.RpcError, match="the router's is 0"):
                list(WorkerStub(channel).Link(iter([Commands()])))
        reply = cluster.client.generate([5], max_tokens=3, temperature=0, ignore_eos=True)
        assert reply.token_ids == tiny.greedy([5], 3)
        assert cluster.dispatcher.cluster.is_connected(linked)
