import pytest
from hypothesis import settings

from tests.support.checkpoints import write_checkpoint, write_tokenizer
from tests.support.cluster import Cluster, eventually

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_tokenizer(folder)
    return write_checkpoint(folder)


@pytest.fixture(scope="session")
def _shared_cluster(tiny):
    with Cluster(tiny, step_tokens=32) as cluster:
        yield cluster


@pytest.fixture
def split(_shared_cluster):
    """One prefill and one decode worker on the tiny model, with chunks of 32 tokens."""
    yield _shared_cluster
    for gate in _shared_cluster.gates.values():
        gate.open()
    eventually(_shared_cluster.is_idle)


@pytest.fixture
def openai(split):
    with split.openai() as client:
        yield client
