"""Workers on one machine divide its cores."""

import pytest

from phasesplit.engine import core_share
from phasesplit.engine.core_share import CoreShare


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_cores_are_divided_among_the_live_workers_that_share_them(tmp_path, monkeypatch):
    def worker(cpus):
        monkeypatch.setattr(core_share, "allowed_cpus", lambda: cpus)
        monkeypatch.setattr(core_share, "usable_cores", lambda: len(cpus))
        return CoreShare(tmp_path)

    monkeypatch.setattr(core_share, "_RECOUNT_EVERY_S", 0)
    first, pinned_elsewhere = worker(range(12)), worker(range(12, 16))
    assert first.threads() == 12
    others = [worker(range(12)), worker(range(12))]
    assert (first.threads(), pinned_elsewhere.threads()) == (4, 4)
    others.pop()
    assert first.threads() == 6
    assert len(list(tmp_path.iterdir())) == 3
