import pytest

from phasesplit.engine.scheduling.tier_manager import TierManager
from phasesplit.engine.tier import loader, saver


@pytest.fixture
def eager_loads(monkeypatch):
    """A tiny model computes a prompt too quickly for a load to pay, or to meet its deadline."""
    monkeypatch.setattr(TierManager, "_load_s", lambda self, size_bytes: 0.0)
    monkeypatch.setattr(loader, "LOAD_GRACE_S", 60)
    monkeypatch.setattr(saver, "REFRESH_EVERY_S", 0.02)
