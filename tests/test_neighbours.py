"""Workers on one machine divide its cores and its memory."""

import pytest

from phasesplit.engine import neighbours
from phasesplit.engine.neighbours import Neighbours
from phasesplit.engine.pool_size import host_pool_bytes


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_cores_are_divided_among_the_live_workers_that_share_them(tmp_path, monkeypatch):
    def worker(cpus):
        monkeypatch.setattr(neighbours, "allowed_cpus", lambda: cpus)
        monkeypatch.setattr(neighbours, "usable_cores", lambda: len(cpus))
        return Neighbours(tmp_path)

    monkeypatch.setattr(neighbours, "_RECOUNT_EVERY_S", 0)
    first, pinned_elsewhere = worker(range(12)), worker(range(12, 16))
    assert first.threads() == 12
    others = [worker(range(12)), worker(range(12))]
    assert (first.threads(), pinned_elsewhere.threads()) == (4, 4)
    others.pop()
    assert first.threads() == 6
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("together", [True, False])
def test_default_pools_never_add_up_to_more_than_the_free_memory(tmp_path, together):
    workers = [Neighbours(tmp_path) for _ in range(5 * together)]
    for index in range(5):
        workers += [] if together else [Neighbours(tmp_path)]
        workers[index].claim_pool(host_pool_bytes(1000, workers[index].pools()))
    pools = workers[0].pools()
    assert len(pools) == 5
    assert min(pools) > 0
    assert 500 <= sum(pools) < 1000
