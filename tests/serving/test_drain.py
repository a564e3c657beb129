"""Emptying a worker, and stopping a router, without failing a request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from phasesplit import Client, Unavailable
from phasesplit.v1.admin_pb2 import DrainRequest, PoolSizes
from phasesplit.v1.admin_pb2_grpc import AdminStub
from tests.support.cluster import FixedSplit, eventually, run
from tests.support.models.checkpoints import random_prompt

GREEDY = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
PROMPT = random_prompt(40)


def drain(cluster, worker, **fields):
    with grpc.insecure_channel(cluster.address) as channel:
        AdminStub(channel).Drain(DrainRequest(worker=worker, **fields))


def held_stream(cluster, name):
    cluster.gates[name].close()
    stream = cluster.client.stream(PROMPT, **GREEDY)
    eventually(lambda: cluster.gates[name].waiting)
    return stream


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
@pytest.mark.parametrize("grace_s", [1000, 0])
def test_a_busy_workers_requests_finish_there_or_move_when_the_grace_ends(tiny, name, grace_s):
    with FixedSplit(tiny, prefill=2, decode=2) as cluster, ThreadPoolExecutor() as pool:
        stream = held_stream(cluster, name)
        drained = pool.submit(drain, cluster, name, grace_s=grace_s)
        eventually(lambda: cluster.state_of(name).state == "draining")
        assert name not in vars(cluster.client.generate(PROMPT, **GREEDY).route).values()
        if not grace_s:
            list(stream)
        assert not drained.done()
        cluster.gates[name].open()
        list(stream)
        drained.result()
        assert (cluster.state_of(name).state, cluster.state_of(name).used_blocks) == ("drained", 0)
    assert stream.reply.token_ids == tiny.greedy(PROMPT, 30)
    assert stream.reply.route.recoveries == (0 if grace_s else 1)


def test_a_drain_ends_when_it_is_undone_or_the_worker_restarts(tiny):
    with FixedSplit(tiny, 0, 0, 2) as cluster:
        drain(cluster, "mixed-0")
        drain(cluster, "mixed-0", undo=True)
        assert cluster.client.generate(PROMPT, **GREEDY).route.decode_worker == "mixed-0"
        drain(cluster, "mixed-0")
        port = cluster.workers["mixed-0"].port
        cluster.stop("mixed-0")
        cluster.add_worker("mixed-0", port=port)
        eventually(lambda: cluster.state_of("mixed-0").state == "ready")


@pytest.mark.parametrize(
    ("worker", "fields", "message"),
    [
        ("decode-0", {}, "No other worker could take over"),
        ("decode-9", {}, "no worker 'decode-9'"),
        ("decode-0", {"grace_s": float("nan")}, "nan"),
    ],
)
def test_a_drain_that_cannot_work_is_refused(split, worker, fields, message):
    with pytest.raises(grpc.RpcError, match=message):
        drain(split, worker, **fields)
    assert split.state_of("decode-0").state == "ready"


def test_a_router_without_ray_cannot_scale(split):
    with grpc.insecure_channel(split.address) as channel:
        with pytest.raises(grpc.RpcError, match="does not manage its workers"):
            AdminStub(channel).Scale(PoolSizes(decode=2))


def test_a_stopping_router_finishes_its_requests_and_takes_no_more(tiny):
    async def begin_to_stop():
        task = asyncio.create_task(cluster.router.finish_requests(1000))
        await asyncio.sleep(0.1)
        return task

    with FixedSplit(tiny) as cluster:
        stream = held_stream(cluster, "decode-0")
        stopping = run(begin_to_stop())
        with Client(cluster.address) as late, pytest.raises(Unavailable):
            late.generate(PROMPT)
        assert not stopping.done()
        cluster.gates["decode-0"].open()
        assert [token for chunk in stream for token in chunk.token_ids] == tiny.greedy(PROMPT, 30)
        eventually(stopping.done)


def test_a_new_router_keeps_a_drain_and_a_leaving_worker_can_be_asked_to_stay(tiny):
    with FixedSplit(tiny, decode=2) as cluster:
        *others, last = cluster.specs.values()

        def tell(**flags):
            run(cluster.router.registry.update([*others, replace(last, **flags)]))

        tell(leaving=True)
        eventually(lambda: cluster.state_of(last.name).state == "drained")
        tell(leaving=False)
        assert cluster.state_of(last.name).state == "ready"

        run(cluster.router.registry.update([]))
        tell(drained=True)
        eventually(lambda: cluster.state_of(last.name).state == "drained")
