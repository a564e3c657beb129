"""A router and a worker with different protocol versions refuse each other."""

import pytest

from phasesplit.rpc.protocol_version import PROTOCOL_VERSION
from tests.support.cluster import Cluster, eventually


@pytest.mark.parametrize(
    ("patches", "worker_version", "router_version"),
    [
        (
            {
                "phasesplit_app.worker.PROTOCOL_VERSION": 0,
                "phasesplit_app.worker.version_mismatch": lambda *_: "",
            },
            0,
            PROTOCOL_VERSION,
        ),
        ({"router.workers.connection.LINK_METADATA": ()}, PROTOCOL_VERSION, 0),
    ],
    ids=["a worker with no version", "a router with no version"],
)
def test_the_status_gives_both_versions(tiny, monkeypatch, patches, worker_version, router_version):
    for name, value in patches.items():
        monkeypatch.setattr(name, value)
    with Cluster(tiny, 0, 0, 0) as cluster:
        cluster.add_worker("mixed-0")
        eventually(lambda: cluster.state_of("mixed-0").state == "refused")
        expected = f"version is {worker_version}, and the router's is {router_version}."
        assert expected in cluster.state_of("mixed-0").detail
