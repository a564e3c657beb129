"""Stopping the loop that watches a server's actors. The router is a stand-in, and no Ray runs."""

import asyncio
from unittest.mock import Mock

import pytest

from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster import deployment
from phasesplit_app.cluster.actors import RouterView
from phasesplit_app.cluster.launch import Launch
from router.settings import RouterSettings


@pytest.mark.parametrize("loop_turns", range(8))
def test_a_stop_that_comes_with_an_answer_of_the_router_is_not_lost(monkeypatch, loop_turns):
    answered = asyncio.Event()

    async def exchange(*news):
        answered.set()
        return RouterView(states={}, asked_sizes=None)

    monkeypatch.setattr(deployment, "spawn", lambda *_: Mock(exchange=Mock(remote=exchange)))
    launch = Launch("model", "model", EngineSettings(), RouterSettings())

    async def stops():
        supervising = asyncio.create_task(
            deployment.Deployment(Mock(), launch, 1, print).supervise()
        )
        await answered.wait()
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        supervising.cancel()
        await asyncio.wait([supervising], timeout=5)
        return supervising.cancelled()

    assert asyncio.run(stops())
