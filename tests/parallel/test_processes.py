"""Tensor-parallel workers with a real process for each follower."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
import torch

from phasesplit import Client
from phasesplit.core.errors import StartupError
from phasesplit.engine.execution.backends import Backend
from phasesplit.engine.execution.runtime import Runtime
from phasesplit.engine.settings import EngineSettings
from phasesplit.kernels.cpu.backend import CpuKernels
from phasesplit_app.worker import start_engine
from tests.support.cluster import FixedSplit, eventually
from tests.support.models.checkpoints import (
    FAMILIES,
    random_prompt,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.models.gpu_like import gpu_like
from tests.support.processes import Server, is_alive
from tests.support.tampering import Pause, tampering

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 20, "max_tokens": 24}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has experts, recurrent state, and 2 KV heads."""
    write_tokenizer(folder := tmp_path_factory.mktemp("hybrid"))
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    return write_checkpoint(folder, **FAMILIES["qwen3_5_moe"] | heads)


@pytest.fixture(scope="module")
def _shared_ranks(hybrid):
    """Degree 2 to 3: heads do not divide evenly, and there are fewer KV heads than ranks."""
    with FixedSplit(hybrid, 0, 0, step_tokens=32, prefix_cache=True) as cluster:
        cluster.add_worker("prefill-0", tensor_parallel=2)
        cluster.add_worker("decode-0", tensor_parallel=3, kv_cache_tokens=1280)
        eventually(lambda: len(cluster.dispatcher.cluster.workers) == 2)
        yield cluster


@pytest.fixture
def sharded(_shared_ranks):
    yield _shared_ranks
    eventually(_shared_ranks.is_idle)


@pytest.fixture(scope="module")
def single(hybrid):
    with FixedSplit(hybrid) as cluster:
        yield cluster


@pytest.mark.parametrize(
    "options",
    [{"echo": True}, {"n": 3}, {"structured_outputs": {"regex": "[a-f ]{30}"}}],
    ids=["prompt logprobs", "choices", "a grammar"],
)
def test_options_give_the_replies_of_single_ranks(single, sharded, options):
    body = {"prompt": random_prompt(50, seed=2), "seed": 1, "logprobs": 3, "max_tokens": 12}

    def choices(cluster):
        status, _, text = cluster.http("/v1/completions", body | options)
        assert status == 200, text
        return json.loads(text)["choices"]

    assert choices(sharded) == choices(single)


def test_preempted_requests_keep_their_tokens(hybrid, sharded):
    """The decode worker's pool holds each of these replies, but not all of them at once."""
    prompts = [random_prompt(100, seed) for seed in range(10, 16)]
    streams = [sharded.client.stream(each, max_tokens=200, **GREEDY) for each in prompts]
    replies = [[token for chunk in each for token in chunk.token_ids] for each in streams]
    assert any(each.reply.route.recoveries for each in streams), "nothing was preempted"
    alone = [sharded.client.generate(each, max_tokens=200, **GREEDY) for each in prompts]
    assert replies == [each.token_ids for each in alone]


def test_concurrent_replies_are_those_of_single_ranks(single, sharded):
    prompts = [random_prompt(length) for length in (1, 16, 33, 90, 200)] * 2
    expected = [single.client.generate(prompt, **SAMPLED) for prompt in prompts]
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda each: sharded.client.generate(each, **SAMPLED), prompts))
    for reply, reference in zip(replies, expected, strict=True):
        assert (reply.token_ids, reply.logprobs) == (reference.token_ids, reference.logprobs)
        assert (reply.route.recoveries, reply.route.decode_worker) == (0, "decode-0")
    assert any(reply.usage.cached_tokens for reply in replies)


def test_cancels_at_any_moment_leave_the_ranks_in_step(hybrid, sharded):
    prompt = random_prompt(300, seed=1)
    decode = sharded.workers["decode-0"].engine.scheduler

    def cancel_when(condition):
        with sharded.client.stream(prompt, max_tokens=900, **GREEDY) as stream:
            next(stream)
            eventually(condition)
        eventually(sharded.is_idle)  # So the next steps are empty.

    with tampering(sharded, pause := Pause()):
        cancel_when(lambda: pause.held)
    cancel_when(lambda: any(each.length > 310 for each in list(decode.sequences.values())))
    reply = sharded.client.generate(prompt, max_tokens=12, **GREEDY)
    assert (reply.token_ids, reply.route.recoveries) == (hybrid.greedy(prompt, 12), 0)


def test_graphs_staging_and_overlapped_steps_work_across_ranks(tiny):
    prompts = [random_prompt(length) for length in (5, 40, 77)]
    with FixedSplit(tiny, 1, 0, backend=gpu_like, step_tokens=32) as cluster:
        cluster.add_worker("decode-0", tensor_parallel=2)
        eventually(lambda: len(cluster.dispatcher.cluster.workers) == 2)
        streams = [cluster.client.stream(each, max_tokens=20, **GREEDY) for each in prompts]
        # With overlapped steps, a grammar splits a step into a forward pass and its sampling.
        constrained = cluster.client.generate(prompts[0], regex="[a-c]{12}", temperature=0)
        assert re.fullmatch("[a-c]{12}", constrained.text)
        for stream, prompt in zip(streams, prompts, strict=True):
            list(stream)
            assert stream.reply.token_ids == tiny.greedy(prompt, 20)
            assert stream.reply.route.recoveries == 0


@pytest.mark.parametrize(
    ("rank", "fault", "message"),
    [
        (1, signal.SIGKILL, "Rank 1 exited with status -9"),
        (1, signal.SIGSTOP, "Rank 1 has not answered|finished no layer"),
        (0, signal.SIGKILL, ""),
    ],
    ids=["a follower dies", "a follower freezes", "rank 0 dies"],
)
def test_a_lost_rank_ends_its_whole_worker_and_costs_no_token(tiny, rank, fault, message):
    prompt, flags = random_prompt(40), ("--dtype", "float32", "--tensor-parallel", 2)
    with (
        FixedSplit(tiny, decode=0) as cluster,
        Server("worker", tiny, "--port", 0, *flags) as group,
    ):
        cluster.point("decode-0", int(group.address.rpartition(":")[2]))
        eventually(lambda: len(cluster.dispatcher.cluster.workers) == 2)
        ranks = group.family()
        with Client(cluster.address) as client:
            stream = client.stream(prompt, max_tokens=1500, **GREEDY)
            for _ in range(3):
                next(stream)
            ranks[rank].send_signal(fault)
            cluster.add_worker("decode-1")
            list(stream)
        assert stream.reply.route.recoveries == 1
        alone = cluster.client.generate(prompt, max_tokens=1500, **GREEDY)
        assert stream.reply.token_ids == alone.token_ids
        assert alone.token_ids[:30] == tiny.greedy(prompt, 30)
        eventually(lambda: not any(map(is_alive, ranks)))
        assert len(ranks) == 2
        assert re.search(message, group.log)
        assert "Traceback" not in group.log


def failing_in_a_follower_s_warm_up():
    backend = Backend(CpuKernels(torch.float32), Runtime(torch.device("cpu")))
    if "phasesplit_app.follower" in psutil.Process().cmdline():
        backend.runtime.compute = Mock(submit=Mock(side_effect=StartupError("It is broken.")))
    return backend


def test_a_follower_s_start_up_error_ends_a_rank_0_that_waits_for_it(tiny):
    before, settings = set(psutil.Process().children()), EngineSettings("cpu", tensor_parallel=2)
    with pytest.raises(StartupError, match=r"^Rank 1: It is broken\.$"):
        start_engine(str(tiny), settings, failing_in_a_follower_s_warm_up)
    assert set(psutil.Process().children()) <= before
