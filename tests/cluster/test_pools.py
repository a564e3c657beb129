"""Resizing and rolling restarts: the router's plan, and how `serve` carries it out, without Ray."""

import logging
from dataclasses import replace
from unittest.mock import Mock

import pytest

from phasesplit.core.errors import InvalidRequest, Unavailable
from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit_app.cluster.pools import WorkerPools
from phasesplit_app.cluster.rolling_restart import RollingRestart
from phasesplit_app.cluster.supervisor import WorkerSupervisor
from router.scheduling.cluster_state import ClusterState, Slo
from router.scheduling.worker_state import Role
from router.workers.pools import AutoscaleSettings, PoolControl, PoolPlan, Restart
from router.workers.spec import WorkerSpec
from tests.support.cluster import Cluster, eventually, run


def sizes(prefill, decode, mixed=0):
    return dict(zip(Role, (prefill, decode, mixed), strict=True))


def control(cluster=None, **max_sizes):
    autoscale = AutoscaleSettings({Role(pool): size for pool, size in max_sizes.items()})
    return PoolControl(cluster or ClusterState(True, Slo()), autoscale, sizes(2, 2, 2), 9, 0)


STARTED = PoolPlan(sizes(1, 1), sizes(1, 1))


def test_a_resize_is_reported_until_it_is_applied_and_outlives_the_router():
    pools = control(decode=3)
    with pytest.raises(Unavailable, match="still starting"):
        pools.scale({Role.DECODE: 2})
    pools.sync(STARTED)
    with pytest.raises(InvalidRequest, match="need 10 ranks, but there is room for 9"):
        pools.scale({Role.DECODE: 4})
    assert pools.scale({Role.DECODE: 2}) == sizes(1, 2)
    lost, second = pools.sync(STARTED), pools.sync(STARTED)
    assert lost == second == PoolPlan(sizes(1, 2), min_sizes=sizes(1, 2), resizes=1)
    assert control(decode=3).sync(second) == second


def test_scaling_one_pool_leaves_the_others_autoscaled_size_and_minimum():
    pools = control(prefill=3)
    pools.sync(PoolPlan(sizes(2, 1), min_sizes=sizes(1, 1)))
    pools.scale({Role.DECODE: 2})
    plan = pools.sync(None)
    assert (plan.sizes, plan.min_sizes) == (sizes(2, 2), sizes(1, 2))


def test_autoscaling_may_not_empty_a_pool_once_the_mixed_workers_are_gone():
    pools = control(prefill=3)
    pools.sync(PoolPlan(sizes(2, 1, 1), min_sizes=sizes(0, 1, 1)))
    pools.scale({Role.MIXED: 0})
    assert pools.sync(None).min_sizes == sizes(1, 1, 0)


def test_the_scheduler_takes_restarts_shows_their_progress_and_logs_drains(tiny, caplog):
    caplog.set_level(logging.INFO, "router")
    with Cluster(tiny) as cluster:
        service = cluster.router.service

        def restart(**fields):
            return list(run(service.drain(DrainRequest(restart=True, **fields))).restarting)

        with pytest.raises(InvalidRequest, match="does not manage its workers"):
            restart()
        service.pools = pools = control(service.dispatcher.cluster, decode=3)
        pools.sync(STARTED)
        with pytest.raises(InvalidRequest, match="no worker 'decode-7'"):
            restart(worker="decode-7")
        with pytest.raises(InvalidRequest, match="cannot be combined"):
            restart(undo=True)
        assert restart(worker="decode-0") == ["decode-0"]
        assert restart() == ["prefill-0", "decode-0"]
        plan = pools.sync(STARTED)  # What `serve` had applied does not undo the request.
        assert cluster.client.status().restart_pending == ("decode-0", "prefill-0")
        pools.sync(replace(plan, restart=Restart(plan.restart.number, error="It failed.")))
        run(service.scale(PoolSizes(decode=2)))
        status = cluster.client.status()
        assert (status.restart_pending, status.restart_error) == ((), "It failed.")
        ranges = [(each.min_size, each.size, each.max_size) for each in status.pools]
        assert ranges == [(1, 1, 1), (2, 2, 3), (0, 0, 0)]
        metrics = cluster.http("/metrics")[2]
        for name, workers in (("min_size", 2), ("size", 2), ("max_size", 3)):
            assert f'phasesplit_pool_{name}{{pool="decode"}} {workers}.0' in metrics
        assert [each.tensor_parallel for each in status.workers] == [1, 1]

        # The last decode worker is drained only if its replacement cannot start before that.
        specs = cluster.specs
        run(service.registry.update([specs["prefill-0"], replace(specs["decode-0"], leaving=True)]))
        run(tick(service))
        assert cluster.state_of("decode-0").state == "ready"
        leaving = replace(specs["decode-0"], leaving=True, makes_room=True)
        run(service.registry.update([specs["prefill-0"], leaving]))
        eventually(lambda: cluster.state_of("decode-0").state == "drained")
        assert cluster.client.generate([5], max_tokens=3).route.decode_worker == "prefill-0"
    assert caplog.text.count("Draining decode-0, which will then stop") == 1


async def tick(service):
    service.tick()


class Worker:
    set_leaving = WorkerSupervisor.set_leaving

    def __init__(self, name, role, resources):
        self.spec, self.resources = WorkerSpec(name, role, ""), resources or f"those of {name}"
        self.task, self.lacks_node = Mock(), False


class World:
    """Stands in for Ray and the router: each tick moves every worker on to its next state."""

    def __init__(self, size, room=99, nodes=99, may_borrow=True):
        """`room` is known in advance, as on one machine. A lack of `nodes` shows only later."""
        self.nodes, self.outcome = nodes, "ready"
        self.pools = WorkerPools(Worker, print)
        self.workers = workers = self.pools.workers
        self.restart = RollingRestart(self.pools, lambda _: len(workers) < room, may_borrow)
        self.pools.resize(size)
        self.pools.router_states = dict.fromkeys(workers, "ready")
        self.ready_counts, self.total_counts, self.now_s = [], [], 0
        self.restart.begin(Restart(1, tuple(workers)))

    def run(self, ticks=200):
        for _ in range(ticks):
            states = {name: self._next_state(name) for name in self.workers}
            self.pools.router_states = states
            self.pools.remove_drained()
            self.now_s += 1
            self.restart.advance(self.now_s)
            self.ready_counts.append(list(states.values()).count("ready"))
            self.total_counts.append(len(self.workers))
        return list(self.workers)

    def _next_state(self, name):
        state, worker = self.pools.state_of(name), self.workers[name]
        if worker.spec.leaving:
            return {"ready": "draining", "draining": "drained"}.get(state, state)
        worker.lacks_node = list(self.workers).index(name) >= self.nodes
        if worker.lacks_node:
            return state
        return {"starting": "connecting", "connecting": self.outcome}.get(state, state)


def test_with_room_each_new_worker_is_ready_before_the_old_one_is_drained():
    world = World(sizes(1, 2))
    assert world.run() == ["prefill-1", "decode-2", "decode-3"]
    assert (min(world.ready_counts), max(world.total_counts)) == (3, 4)
    assert world.restart.progress == Restart(1)
    assert world.workers["decode-3"].resources == "those of decode-1"


@pytest.mark.parametrize("limit", [{"room": 3}, {"nodes": 3}])
def test_with_no_room_one_worker_at_a_time_is_missing(limit):
    world = World(sizes(1, 2), **limit)
    names = world.run()
    assert [name.partition("-")[0] for name in names] == ["prefill", "decode", "decode"]
    assert not {"prefill-0", "decode-0", "decode-1"} & set(names)
    assert (min(world.ready_counts), world.ready_counts[-1]) == (2, 3)
    assert max(world.total_counts) == limit.get("room", 4)
    assert world.restart.progress == Restart(1)


@pytest.mark.parametrize(("size", "may_borrow"), [(sizes(1, 1), False), (sizes(0, 0, 1), True)])
def test_with_no_room_and_no_stand_in_nothing_is_stopped(size, may_borrow):
    world = World(size, room=sum(size.values()), may_borrow=may_borrow)
    before = list(world.workers)
    assert world.run() == before
    assert f"no other could take over from {before[0]}" in world.restart.progress.error


@pytest.mark.parametrize(
    ("outcome", "why"), [("failed", "failed"), ("refused", "refused"), ("connecting", "reached")]
)
def test_a_replacement_that_fails_ends_the_restart_and_costs_no_worker(outcome, why):
    world = World(sizes(1, 2))
    world.outcome = outcome
    assert world.run() == ["prefill-0", "decode-0", "decode-1"]
    _, pending, error = world.restart.progress
    assert not pending
    assert error.startswith("prefill-1, which was to replace prefill-0")
    assert why in error


def test_with_no_room_a_replacement_that_fails_is_kept_for_its_retries():
    world = World(sizes(1, 2), room=3)
    world.outcome = "failed"
    assert world.run() == ["decode-0", "decode-1", "prefill-1"]


@pytest.mark.parametrize("room", [4, 99])
@pytest.mark.parametrize("ticks", range(1, 16, 2))
@pytest.mark.parametrize("size", [sizes(1, 1), sizes(3, 1), sizes(0, 0, 2)])
def test_a_resize_at_any_point_of_a_restart_ends_with_new_workers_of_that_size(size, ticks, room):
    world = World(sizes(2, 2), room)
    before = set(world.workers)
    world.run(ticks)
    world.restart.resize(size)
    names = world.run(60)
    assert {role: sum(name.startswith(role) for name in names) for role in Role} == size
    assert not before & set(names)
    assert world.restart.progress == Restart(1)
