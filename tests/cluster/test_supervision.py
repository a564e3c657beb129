"""Cancelling `Deployment.supervise`. The router is a mock, and Ray is not started."""

import asyncio
from unittest.mock import Mock

import pytest

from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster import deployment
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import RouterState
from router.settings import RouterSettings


@pytest.mark.parametrize("loop_turns", range(8))
def test_a_cancel_that_races_with_a_router_sync_is_not_lost(monkeypatch, loop_turns):
    answered = asyncio.Event()

    async def sync(*news):
        answered.set()
        return RouterState(states={}, requested_sizes=None, request_id="")

    monkeypatch.setattr(deployment, "spawn", lambda *_: Mock(sync=Mock(remote=sync)))
    config = ActorConfig("model", "model", EngineSettings(), RouterSettings())

    async def stops():
        supervising = asyncio.create_task(deployment.Deployment(Mock(), config, print).supervise())
        await answered.wait()
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        supervising.cancel()
        await asyncio.wait([supervising], timeout=5)
        return supervising.cancelled()

    assert asyncio.run(stops())
