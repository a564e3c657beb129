"""The router with real workers: load, limits, deadlines and lost links."""

import asyncio
import random
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from phasesplit import AsyncClient, Overloaded, Timeout, Unavailable
from tests.support.cluster import FixedSplit, eventually, run
from tests.support.models.checkpoints import random_prompt

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_uneven_prompts_spread_by_load_and_not_by_count(tiny):
    with FixedSplit(tiny, prefill=2, decode=2) as cluster:
        for gate in cluster.gates.values():
            gate.close()
        streams = []
        for length in (1200, *[100] * 6):
            streams.append(cluster.client.stream(random_prompt(length), max_tokens=4, **GREEDY))
            eventually(lambda: len(cluster.dispatcher.active) == len(streams))
        for gate in cluster.gates.values():
            gate.open()
        routes = [(list(stream) and stream.reply.route) for stream in streams]
    workers = [(route.prefill_worker, route.decode_worker) for route in routes]
    assert len(set(workers[1:])) == 1
    assert not set(workers[0]) & set(workers[1])


def test_after_200_requests_with_random_cancellations_every_count_is_zero(tiny):
    chance = random.Random(0)
    prompts = [random_prompt(length) for length in (3, 17, 40, 90, 150, 260)]
    expected = [tiny.greedy(prompt, 40) for prompt in prompts]
    outcomes = Counter()

    async def one(client, index, chunks_wanted, patience_s):
        tokens = []
        try:
            async with asyncio.timeout(patience_s):
                stream = client.stream(prompts[index], max_tokens=40, **GREEDY)
                async for chunk in stream:
                    tokens += chunk.token_ids
                    if len(tokens) >= chunks_wanted:
                        outcomes["left"] += 1
                        break
                else:
                    assert len(tokens) == 40
                    outcomes.update(
                        [stream.reply.route.prefill_worker, stream.reply.route.decode_worker]
                    )
        except TimeoutError:
            outcomes["timed out"] += 1
        assert tokens == expected[index][: len(tokens)]

    async def many(address):
        async with AsyncClient(address) as client, asyncio.TaskGroup() as group:
            for _ in range(200):
                patience_s = chance.choice([None, None, chance.uniform(0, 0.3)])
                group.create_task(
                    one(client, chance.randrange(6), chance.randrange(80), patience_s)
                )
                await asyncio.sleep(chance.uniform(0, 0.01))

    with FixedSplit(tiny, prefill=2, decode=2, kv_cache_tokens=512, step_tokens=64) as cluster:
        run(many(cluster.address))
        assert eventually(cluster.is_idle)
    assert set(outcomes) == {
        "left",
        "timed out",
        *(f"{r}-{i}" for r in ("prefill", "decode") for i in (0, 1)),
    }


def test_a_full_queue_refuses_and_a_deadline_frees_its_place(tiny):
    with FixedSplit(tiny, kv_cache_tokens=160, max_queued=1) as cluster:
        cluster.gates["prefill-0"].close()
        client, prompt = cluster.client, random_prompt(100)
        running = client.stream(prompt, max_tokens=5, **GREEDY)
        eventually(lambda: cluster.dispatcher.active)
        with client.stream(prompt, max_tokens=5):
            eventually(lambda: client.status().queued)
            with pytest.raises(Overloaded, match="full at 1"):
                client.generate(prompt, max_tokens=5)
        eventually(lambda: not client.status().queued)
        with pytest.raises(Timeout):
            client.generate(prompt, max_tokens=5, timeout=0.2)
        eventually(lambda: not client.status().queued)
        cluster.gates["prefill-0"].open()
        assert sum(len(chunk.token_ids) for chunk in running) == 5


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
def test_a_stream_outlives_its_worker_which_comes_back_on_another_port(tiny, name):
    prompt = random_prompt(50)
    with FixedSplit(tiny) as cluster:
        gate = cluster.gates[name]
        gate.close()
        stream = cluster.client.stream(prompt, max_tokens=30, repetition_penalty=1.3, **GREEDY)
        eventually(lambda: gate.waiting)
        cluster.stop(name)
        gate.open()
        eventually(lambda: cluster.state_of(name).state == "connecting")
        cluster.add_worker(name)
        tokens = [token for chunk in stream for token in chunk.token_ids]
    assert tokens == tiny.greedy(prompt, 30, repetition_penalty=1.3)
    assert stream.reply.route.recoveries >= 1


def test_a_new_router_takes_a_worker_over_and_the_old_ones_jobs_are_dropped(tiny):
    with FixedSplit(tiny, 0, 0, 1) as old, FixedSplit(tiny, 0, 0, 0) as new:
        worker = old.workers["mixed-0"]
        old.gates["mixed-0"].close()
        with old.client.stream([5], max_tokens=2000, **GREEDY):
            eventually(lambda: old.gates["mixed-0"].waiting)
            new.point("mixed-0", worker.port)
            eventually(lambda: old.state_of("mixed-0").state == "refused")
            old.gates["mixed-0"].open()
            eventually(lambda: not worker.engine.scheduler.sequences)
        assert new.client.generate([5], max_tokens=3, **GREEDY).token_ids == tiny.greedy([5], 3)


def test_health_follows_the_workers_and_reflection_lists_the_api(tiny):
    with FixedSplit(tiny, 0, 0, 0) as cluster, grpc.insecure_channel(cluster.address) as channel:

        def is_serving():
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            return reply.status == health_pb2.HealthCheckResponse.SERVING

        assert not is_serving()
        with pytest.raises(Unavailable, match="waiting for its first workers"):
            cluster.client.generate([5])
        cluster.add_worker("mixed-0")
        eventually(is_serving)
        cluster.stop("mixed-0")
        eventually(lambda: not is_serving())
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "phasesplit.v1.Inference" in database.get_services()
        assert database.FindFileContainingSymbol("phasesplit.v1.Inference").service[0].method
