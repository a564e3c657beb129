"""A GPU's prefill step takes at least the host's time to launch it. All times are simulated."""

import asyncio
import itertools
import math
import random
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from phasesplit.core.events import Job
from phasesplit.core.kv.kv_layout import KvLayout
from phasesplit.core.sampling import SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepLimits, StepWork
from phasesplit.core.step_io import StepOutput
from phasesplit.engine import engine as engine_module
from phasesplit.engine.scheduling.batching import work_of
from phasesplit.engine.scheduling.scheduler import Scheduler
from phasesplit.engine.startup import warm_up
from phasesplit.engine.startup.loading import load_engine
from phasesplit.model.config import read_config
from phasesplit.rpc.worker_messages import decode_report, encode_report
from phasesplit_app.planner.step_times import Sample, StepTimeModel
from phasesplit_app.simulation.cluster import Machine, SimulatedCluster
from router.scheduling.cluster_state import Slo
from tests.support.cluster import SETTINGS

FLOOR_S = 0.025
# Assumed times for an 8B model on an H100: 5 ms to read the weights, and 42,000 tokens/s.
MODEL = StepCostModel(0.005, 1 / 42_000, 8e-10, 2.4e-5, 4e-8, launch_floor_s=FLOOR_S)
ITL_S = 0.025
"""The default target for that model, which is 5 decode steps."""


def device_s(tokens, pairs, decodes=0, context_tokens=0):
    return 0.005 + tokens / 42_000 + 8e-10 * pairs + 2.4e-5 * decodes + 4e-8 * context_tokens


def true_step_s(work):
    return max(FLOOR_S if work.prefill_tokens else 0, device_s(*work[1:]))


def prefill_rate(estimate, itl_s, prompt_tokens=3000, sees_waits=True):
    """Prefill beside a stream for 600 steps. Return tokens/s and the p90 step of the last 300."""
    scheduler, rng, steps = Scheduler(20_000, 2048, 9), random.Random(0), []
    scheduler.cost_model, scheduler.limits = estimate, StepLimits(itl_s)
    scheduler.receive_kv(scheduler.admit(Job(0, [5], [], SamplingParams(999))), SampledToken(7), 0)
    for attempt_id in range(1, 601):
        if len(scheduler.sequences) < 2:
            tokens = int(prompt_tokens * rng.uniform(0.5, 1.5))
            scheduler.admit(Job(attempt_id, [5] * tokens, [], SamplingParams(1)))
        work = work_of(step := scheduler.plan())
        took_s = true_step_s(work) * math.exp(rng.gauss(0, 0.05))
        output = StepOutput([SampledToken(7) for chunk in step if chunk.samples])
        if was_launch_bound := sees_waits and device_s(*work[1:]) < FLOOR_S:
            scheduler.cost_model = scheduler.cost_model.updated_by_launch(work, took_s)
        scheduler.commit(step, output, None if was_launch_bound else took_s)
        steps.append((work.prefill_tokens, took_s))
    tokens, times_s = zip(*steps[300:], strict=True)
    return sum(tokens) / sum(times_s), sorted(times_s)[270]


@pytest.mark.parametrize(
    "estimate",
    [
        MODEL,
        MODEL.scaled(0.6),
        MODEL._replace(launch_floor_s=FLOOR_S * 0.6),
        MODEL._replace(launch_floor_s=FLOOR_S * 2),
        MODEL._replace(prefill_token_s=1 / 25_000),
        MODEL._replace(prefill_token_s=1 / 70_000),
    ],
    ids=["exact", "all low", "floor low", "floor high", "tokens high", "tokens low"],
)
@pytest.mark.parametrize("sees_waits", [True, False])
def test_prefill_keeps_80_percent_of_its_rate_under_a_limit_below_the_floor(estimate, sees_waits):
    rate, p90_step_s = prefill_rate(estimate, ITL_S, sees_waits=sees_waits)
    assert rate >= 0.8 * prefill_rate(MODEL, math.inf)[0]
    assert p90_step_s < 1.35 * FLOOR_S, "streams should wait little longer than they must"


def test_a_floor_that_has_grown_fourfold_is_learned_even_within_long_prompts():
    rate, _ = prefill_rate(MODEL._replace(launch_floor_s=FLOOR_S / 4), ITL_S, 30_000)
    assert rate >= 0.8 * prefill_rate(MODEL, math.inf, 30_000)[0]


def test_a_model_without_the_floor_cuts_chunks_without_end():
    rate, _ = prefill_rate(MODEL._replace(launch_floor_s=0), ITL_S, sees_waits=False)
    assert rate < 0.1 * prefill_rate(MODEL, math.inf)[0]


def test_a_simulated_cluster_keeps_80_percent_of_its_prefill_rate():
    def prefill_s(itl_s):
        machine = Machine(true_step_s, MODEL, 400_000, 2048, 0)
        cluster = SimulatedCluster({"mixed-0": machine}, "adaptive", Slo(60, itl_s), 0, False)
        stream, prompts = (0, [0] * 10, 400, b""), [(0.1, [0] * 3000, 1, b"")] * 60
        stream, *prompts = cluster.run([stream, *prompts])
        done_s = max(timeline.token_times_s[0] for timeline in prompts)
        assert stream.token_times_s[-1] > done_s, "the limit holds only beside a stream"
        return done_s - 0.1

    assert 0.8 <= prefill_s(10) / prefill_s(ITL_S) < 1


@pytest.mark.parametrize(("steps_in_flight", "expected_s"), [(2, FLOOR_S), (1, 0)])
def test_the_warm_up_measures_the_floor_if_launches_overlap(
    monkeypatch, steps_in_flight, expected_s
):
    times_s = [0.0]

    def launch(chunks, on_layers_stored):
        ((start, end, *_),) = chunks
        work = (0, 0, 1, end) if start else (end, end**2 / 2, 0, 0)
        times_s.append(times_s[-1] + true_step_s(StepWork(1, *work)))
        return SimpleNamespace(result=lambda: StepOutput([SampledToken(7)]))

    monkeypatch.setattr(warm_up, "time", SimpleNamespace(monotonic=lambda: times_s[-1]))
    runtime = SimpleNamespace(steps_in_flight=steps_in_flight)
    config = read_config(Path(__file__).parents[2] / "configs" / "llama-3-8b")
    cache = SimpleNamespace(layout=KvLayout(config.layer_specs(8192), 2))
    runner = SimpleNamespace(
        launch=launch, runtime=runtime, cache=cache, decoder=Mock(config=config)
    )
    model = warm_up.measure_cost_model(runner, config, 1000, 2048)
    assert model.launch_floor_s == pytest.approx(expected_s)
    assert model.prefill_token_s == pytest.approx(1 / 42_000, rel=0.05)


def test_the_floor_reaches_the_router():
    scheduler = Scheduler(1, 1, 1)
    scheduler.cost_model = MODEL
    assert decode_report(encode_report(scheduler.report())).cost_model.launch_floor_s == FLOOR_S


def test_the_planner_finds_the_floor_in_a_gpus_profile():
    chunks = [(2**power, 4**power / 2) for power in range(1, 12)] + [(2048, 2e7)]
    prefills = [Sample(*each, true_step_s(StepWork(1, *each, 0, 0))) for each in chunks]
    batches = [(1, 50), (1, 5000), (256, 12_800)]
    decodes = [Sample(*each, device_s(0, 0, *each)) for each in batches]
    step_times = StepTimeModel(prefills, decodes, overlaps_launch=True)
    for work in ((100, 5000, 0, 0), (100, 5000, 64, 64_000), (1500, 1e6, 64, 64_000), (0, 0, 8, 9)):
        expected_s = true_step_s(StepWork(1, *work))
        assert step_times.step_s(StepWork(1, *work)) == pytest.approx(expected_s, rel=0.01)
    assert step_times.cost_model(2048).launch_floor_s == FLOOR_S
    assert StepTimeModel(prefills, decodes).cost_model(2048).launch_floor_s == 0


@pytest.mark.parametrize(("prompt_tokens", "every_steps"), [(200, 10), (1000, 20), (3000, 1)])
def test_the_engine_charges_each_of_two_steps_in_flight_its_own_time(
    tiny, monkeypatch, prompt_tokens, every_steps
):
    """The host takes the floor to launch a prefill, and 1 ms to launch the decode after it."""
    clock, device, numbers = SimpleNamespace(now_s=0.0), deque(), itertools.count(1)

    def run_until(time_s):
        while device and device[0][0] <= time_s:
            clock.now_s, done = device.popleft()
            done.set_result(None)
        clock.now_s = time_s

    async def launch(method, step, argument):
        if (number := next(numbers)) > 600:
            raise StopAsyncIteration
        if number % every_steps == 0 and len(scheduler.sequences) < 3:
            scheduler.admit(Job(number, [5] * prompt_tokens, [], SamplingParams(1)))
        work, began_s = work_of(step), max(clock.now_s, device[-1][0] if device else 0)
        run_until(clock.now_s + (FLOOR_S if work.prefill_tokens else 0.001))
        device.append((max(began_s + device_s(*work[1:]), clock.now_s + 3e-4), done := Future()))
        output = StepOutput([SampledToken(7) for chunk in step if chunk.samples])
        return SimpleNamespace(done=done, result=lambda: output)

    async def wait_for_the_device(future):
        run_until(device[0][0])

    engine = load_engine(str(tiny), SETTINGS)
    scheduler = engine.scheduler = Scheduler(20_000, 2048, 9)
    scheduler.cost_model, scheduler.limits = MODEL, StepLimits(ITL_S)
    scheduler.receive_kv(scheduler.admit(Job(0, [5], [], SamplingParams(999))), SampledToken(7), 0)
    engine._launch, engine.runner.runtime.steps_in_flight = launch, 2
    monkeypatch.setattr(engine_module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    monkeypatch.setattr(engine_module, "asyncio", Mock(wrap_future=wait_for_the_device))
    with pytest.raises(StopAsyncIteration):
        asyncio.run(engine._run_steps())
    # A prefill's launch overlaps the 5 ms decode step before it.
    assert 0.75 * FLOOR_S < scheduler.cost_model.launch_floor_s < 1.1 * FLOOR_S
    assert scheduler.cost_model.prefill_token_s == pytest.approx(1 / 42_000, rel=0.2)
