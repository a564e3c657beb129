"""Supervising the router and a worker. Their actors are mocks, and Ray is not started."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from phasesplit.engine.settings import EngineSettings
from phasesplit_app.cluster import actors, deployment, supervisor
from phasesplit_app.cluster.actor_config import ActorConfig
from phasesplit_app.cluster.actors import Node, RouterState
from phasesplit_app.cluster.resources import ActorResources
from router.scheduling.worker_state import Role
from router.settings import RouterSettings


@pytest.mark.parametrize("loop_turns", range(8))
def test_a_cancel_that_races_with_a_router_sync_is_not_lost(monkeypatch, loop_turns):
    answered = asyncio.Event()

    async def sync(*news):
        answered.set()
        return RouterState(states={}, plan=None)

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


def test_a_worker_that_starts_later_gets_the_hub_token_of_that_time(monkeypatch):
    actor = Mock()
    actor.node.remote = AsyncMock(return_value=Node("id", "127.0.0.1", "a node"))
    actor.ensure_started.remote = start = AsyncMock(return_value="127.0.0.1:1")
    monkeypatch.setattr(supervisor, "spawn", lambda *_: actor)
    monkeypatch.setattr(supervisor.ray, "kill", Mock())
    monkeypatch.setattr("huggingface_hub.get_token", Mock(side_effect=["first", "renewed"]))
    config = ActorConfig("org/model@commit", "", EngineSettings(), RouterSettings())

    async def start_worker():
        arguments = (Mock(occupied={}), config, "decode-0", Role.DECODE, ActorResources("cpu"))
        worker = supervisor.WorkerSupervisor(*arguments)
        while not (worker.spec.address or worker.task.done()):
            await asyncio.sleep(0.001)

    for _ in range(2):
        asyncio.run(start_worker())
    assert [call.args for call in start.call_args_list] == [("first",), ("renewed",)]


@pytest.mark.parametrize(("own", "raylet", "warns"), [(15, 0, True), (0, 0, False), (5, 5, False)])
def test_an_actor_warns_if_ray_has_lowered_its_priority(monkeypatch, caplog, own, raylet, warns):
    process = Mock(nice=lambda: own)
    process.parent.return_value.nice.return_value = raylet
    monkeypatch.setattr(actors.psutil, "Process", lambda: process)
    actors._warn_if_deprioritized()
    assert ("RAY_worker_niceness=0" in caplog.text) == warns
