"""Bucket padding, the overlapped loop, stripes and the staging ring, run on a CPU."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import torch

from decode_worker import fetcher
from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine import grammar_masks
from phasesplit.engine.execution.runtime import CudaRuntime, Runtime
from phasesplit.kv_transfer.threads import run_in_thread
from tests.support.cluster import FixedSplit, run
from tests.support.models.checkpoints import random_prompt
from tests.support.models.gpu_like import gpu_like
from tests.support.tampering import tampering

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _many_frames_and_stripes(monkeypatch):
    monkeypatch.setattr(Runtime, "frame_bytes", 4096)
    monkeypatch.setattr(fetcher, "STRIPE_BYTES", 20_000)
    monkeypatch.setattr(fetcher, "MAX_STRIPES", 4)


def together(cluster, requests):
    with cluster, ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda each: cluster.client.generate(each[0], **each[1]), requests))


def test_padded_overlapped_steps_give_transformers_tokens(tiny):
    cluster = FixedSplit(tiny, backend=gpu_like, step_tokens=48)
    runner, seen = cluster.workers["decode-0"].engine.runner, set()
    launch, load = runner.launch, runner.graphs.load

    def watched_launch(step, on_layer_stored):
        seen.update("overlap" for chunk in step if not chunk.token_ids)
        return launch(step, on_layer_stored)

    runner.launch = watched_launch
    runner.graphs.load = lambda batch, shape: seen.add(len(batch.positions)) or load(batch, shape)
    graphs, prefill_shapes = cluster.workers["prefill-0"].engine.runner.graphs, set()
    replay = graphs.replay
    graphs.replay = lambda shape, *rest: prefill_shapes.add(shape) or replay(shape, *rest)
    requests = [
        (random_prompt(1 + 13 * i), {"max_tokens": 90 - 5 * i, **GREEDY}) for i in range(11)
    ]
    replies = together(cluster, requests)
    for (prompt, options), reply in zip(requests, replies, strict=True):
        assert reply.token_ids == tiny.greedy(prompt, options["max_tokens"])
    assert "overlap" in seen
    assert any(shape.prefills for shape in prefill_shapes)
    assert seen & {3, 5, 6, 7, 9, 10, 11}, "no step needed padding"


@pytest.mark.parametrize("pools", [(1, 1, 0), (0, 0, 1)], ids=["split", "mixed"])
def test_overlap_changes_no_token_under_penalties_stops_and_preemption(tiny, pools):
    options = {"max_tokens": 80, "min_tokens": 30, "stop_token_ids": range(10), "logprobs": 2}
    options |= {"frequency_penalty": 1.5, "repetition_penalty": 1.2, "top_p": 0.9}
    requests = [(random_prompt(5 + 7 * seed), {"seed": seed, **options}) for seed in range(9)]
    plain = together(FixedSplit(tiny), requests)
    tight = {"kv_cache_tokens": 192, "step_tokens": 20}
    overlapped = together(FixedSplit(tiny, *pools, backend=gpu_like, **tight), requests)
    assert [(r.token_ids, r.logprobs) for r in overlapped] == [
        (r.token_ids, r.logprobs) for r in plain
    ]
    assert {reply.finish_reason for reply in overlapped} == {"stop", "length"}
    assert any(reply.route.recoveries for reply in overlapped)


def test_a_captured_pass_replays_its_graphs_in_order_with_each_layer_reported_between(monkeypatch):
    log, capturing = [], []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert not capturing
            self.kernels = []
            capturing.append(self)

        def capture_end(self):
            assert capturing.pop() is self

        def replay(self):
            log.extend(self.kernels)

    def forward(on_layers_stored):
        for layer in range(5):
            (capturing[0].kernels if capturing else log).append(f"layer {layer}")
            if layer % 2:
                on_layers_stored(layer)

    monkeypatch.setattr(torch, "cuda", MagicMock(CUDAGraph=Graph))
    replay = CudaRuntime(torch.device("cpu"), graphs=True).capture(forward)
    assert (len(log), capturing) == (5, []), "it runs once for real before it is captured"
    log.clear()
    replay(log.append)
    assert log == ["layer 0", "layer 1", 1, "layer 2", "layer 3", 3, "layer 4"]


@pytest.mark.parametrize("is_device_first", [True, False])
def test_a_step_that_waited_for_the_host_corrects_only_the_launch_floor(tiny, is_device_first):
    with FixedSplit(tiny, 0, 0, 1, backend=gpu_like) as cluster:
        engine = cluster.workers["mixed-0"].engine
        before = engine.scheduler.cost_model = StepCostModel(*[1e-9] * 5, launch_floor_s=1e-9)
        if is_device_first:
            engine.runner.runtime.compute = Runtime(torch.device("cpu")).compute
        else:
            # The step ends only after the loop has found nothing more to plan, and waits for it.
            plan, device_runs = engine.scheduler.plan, threading.Event()
            engine.runner.runtime.compute.hold_until(device_runs)

            def plan_then_release():
                if not (step := plan()) and engine.scheduler.sequences:
                    asyncio.get_running_loop().call_soon(device_runs.set)
                return step

            engine.scheduler.plan = plan_then_release
        cluster.client.generate(random_prompt(20), max_tokens=1)
    after = engine.scheduler.cost_model
    assert (after.launch_floor_s > before.launch_floor_s) == is_device_first
    assert (after.prefill_token_s == before.prefill_token_s) == is_device_first


def steps_by_stream(cluster, **guided):
    """Run a plain stream and one with a grammar. Return the steps in which each got a token."""
    scheduler, steps = cluster.workers["mixed-0"].engine.scheduler, {False: [], True: []}
    commit, numbers = scheduler.commit, itertools.count()

    def watched_commit(step, *rest):
        number = next(numbers)
        for chunk in step:
            steps[bool(chunk.sampling.grammar)] += [number] * chunk.samples
        commit(step, *rest)

    scheduler.commit = watched_commit
    with cluster.client.stream([7], max_tokens=2000, **GREEDY) as plain:
        next(plain)
        reply = cluster.client.generate([5, 9], regex="[0-9]{30}", **guided)
    return reply, steps[False], steps[True]


def test_a_stream_with_a_grammar_gets_a_token_in_every_step(tiny, split, monkeypatch):
    monkeypatch.setattr(
        grammar_masks, "_MASK_WAIT_S", 30
    )  # So that a slow machine makes no mask late.
    with FixedSplit(tiny, 0, 0, 1, backend=gpu_like) as cluster:
        reply, _, steps = steps_by_stream(cluster, seed=1)
    assert steps == list(range(steps[0], steps[0] + 31))
    assert reply.token_ids == split.client.generate([5, 9], regex="[0-9]{30}", seed=1).token_ids


def test_a_late_mask_costs_only_its_own_stream_and_changes_no_token(tiny, split, monkeypatch):
    options, update = {"seed": 1, "frequency_penalty": 1}, grammar_masks.GrammarMasks._update
    expected = split.client.generate([5, 9], regex="[0-9]{30}", **options)

    async def update_after_two_more_steps(self, sequence):
        plain = next(iter(scheduler.sequences.values()))
        length = len(plain.token_ids)
        while len(plain.token_ids) < length + 2:
            await asyncio.sleep(0.001)
        await update(self, sequence)

    monkeypatch.setattr(grammar_masks.GrammarMasks, "_update", update_after_two_more_steps)
    with FixedSplit(tiny, 0, 0, 1, backend=gpu_like) as cluster:
        scheduler = cluster.workers["mixed-0"].engine.scheduler
        reply, plain_steps, steps = steps_by_stream(cluster, **options)
    assert reply.token_ids == expected.token_ids
    assert steps[-1] - steps[0] >= 2 * 30
    assert plain_steps == list(range(len(plain_steps)))


def test_a_large_transfer_is_striped_and_a_bad_stripe_is_fetched_again(tiny):
    dropped, sent = [], []

    async def drop_one(frame, data, attempt):
        if frame.region.layers.start == 1 and not dropped:
            dropped.append(frame.region)
            return []
        sent.append(frame.region)
        return [data]

    prompt = random_prompt(200)
    with FixedSplit(tiny, backend=gpu_like) as cluster, tampering(cluster, drop_one):
        reply = cluster.client.generate(prompt, max_tokens=9, **GREEDY)
    assert (reply.token_ids, reply.route.recoveries) == (tiny.greedy(prompt, 9), 0)
    assert dropped[0] in sent
    assert {(each.layers.start, each.layers.step) for each in sent} == {(0, 3), (1, 3), (2, 3)}


def test_a_cancelled_copy_has_stopped_by_the_time_that_its_task_ends():
    began, may_finish, order = threading.Event(), threading.Event(), []

    def slow_copy():
        began.set()
        may_finish.wait()
        order.append("copied")

    async def cancel_twice():
        task = asyncio.create_task(run_in_thread(slow_copy, lambda: order.append("aborted")))
        await asyncio.to_thread(began.wait)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        may_finish.set()
        await asyncio.wait([task])
        order.append("cancelled" if task.cancelled() else "ended")

    run(cancel_twice())
    assert order == ["aborted", "copied", "cancelled"]
