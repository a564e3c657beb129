import threading

import pytest

from phasesplit.model.vision import VisionEncoder
from tests.support.cluster import FixedSplit
from tests.support.models.vision import write_gemma, write_idefics


@pytest.fixture(scope="package")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="package")
def idefics(tmp_path_factory):
    return write_idefics(tmp_path_factory.mktemp("idefics"))


@pytest.fixture(params=["gemma", "idefics"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def served(idefics):
    with FixedSplit(idefics, prefix_cache=True) as cluster:
        yield cluster


@pytest.fixture
def embedded(monkeypatch):
    """The tiles that any worker has encoded. The test may hold them up."""
    tiles, embed = [], VisionEncoder.embed
    gate = threading.Event()
    gate.set()

    def counting(self, tile, threads):
        tiles.append(tile)
        gate.wait()
        return embed(self, tile, threads)

    monkeypatch.setattr(VisionEncoder, "embed", counting)
    yield tiles, gate
    gate.set()
