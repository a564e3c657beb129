from dataclasses import replace

import pytest
from hypothesis import settings

from phasesplit.engine.scheduling.tier_manager import TierManager
from phasesplit.engine.settings import KvTransportChoice
from phasesplit.engine.tier import loader, saver
from tests.support import cluster as clusters
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.checkpoints import write_checkpoint, write_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_tokenizer(folder)
    return write_checkpoint(folder)


@pytest.fixture(scope="session")
def _shared_server(tiny):
    with Cluster(tiny, step_tokens=32) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _shared_split(tiny):
    with FixedSplit(tiny, step_tokens=32) as cluster:
        yield cluster


def _until_idle(cluster):
    yield cluster
    for gate in cluster.gates.values():
        gate.open()
    eventually(cluster.is_idle)


@pytest.fixture
def server(_shared_server):
    """The default configuration: 1 + 1 workers on the tiny model, with chunks of 32 tokens."""
    yield from _until_idle(_shared_server)


@pytest.fixture
def split(_shared_split):
    """The same workers as a `FixedSplit`, for tests that need every request to be split."""
    yield from _until_idle(_shared_split)


@pytest.fixture
def openai(server):
    with server.openai() as client:
        yield client


@pytest.fixture(params=["grpc", "shared memory", "socket"])
def kv_transport(request, monkeypatch):
    """Make the test's clusters use each transport in turn."""
    if request.param != "grpc":
        direct = replace(clusters.SETTINGS, kv_transport=KvTransportChoice.DIRECT)
        monkeypatch.setattr(clusters, "SETTINGS", direct)
    if request.param == "socket":
        clusters.act_as_separate_hosts(monkeypatch)
    return request.param


@pytest.fixture
def eager_loads(monkeypatch):
    """A tiny model computes a prompt too quickly for a load to pay, or to meet its deadline."""
    monkeypatch.setattr(TierManager, "_load_s", lambda self, size_bytes: 0.0)
    monkeypatch.setattr(loader, "LOAD_GRACE_S", 60)
    monkeypatch.setattr(saver, "REFRESH_EVERY_S", 0.02)
