"""The choices of a request share their prompt, grammar and bias, on the wire and in the worker."""

import asyncio
import json
import random
from array import array
from dataclasses import replace

import pytest
import torch

from phasesplit.core import shared_values
from phasesplit.core.events import Job
from phasesplit.core.images import Tile
from phasesplit.core.kv.block_hashes import hash_blocks
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.shared_values import SharedBias, SharedPrompt
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.sampler import add_biases
from phasesplit.engine.scheduling.sequence import Sequence
from phasesplit.rpc.link_commands import NUM_SLOTS, CommandDecoder, CommandEncoder
from phasesplit_app import worker
from router.workers import connection
from tests.support.models.checkpoints import random_prompt


def large_job(number):
    sampling = SamplingParams(
        9,
        logit_bias=dict.fromkeys(range(number, number + 500), 0.5),
        stop_token_ids=frozenset(range(number, number + 500)),
        grammar=f"{number} " * 500,
    )
    tiles = [Tile(b"digest", each, range(number, number + 4), False) for each in range(100)]
    return Job(number, array("i", range(number, number + 500)), [], sampling, tiles=tiles)


def large_values(job):
    each = job.sampling
    return job.prompt_ids, job.tiles, each.logit_bias, each.stop_token_ids, each.grammar


def test_large_values_cross_a_link_once_and_arrive_as_one_object():
    encoder, decoder, job = CommandEncoder(), CommandDecoder(), large_job(1)
    choices = [replace(job, sampling=replace(job.sampling, seed=seed)) for seed in range(3)]

    messages = [encoder.encode([choice]) for choice in choices]
    received = [decoder.decode(message.commands[0]) for message in messages]

    assert received == choices
    assert messages[0].ByteSize() > 5000 > 300 > messages[2].ByteSize()
    assert [*map(id, large_values(received[0]))] == [*map(id, large_values(received[2]))]


def test_jobs_keep_their_own_values_as_slots_are_reused():
    encoder, decoder, generator = CommandEncoder(), CommandDecoder(), random.Random(0)
    jobs = [large_job(number) for number in range(NUM_SLOTS // 3)]
    for number in range(200):
        jobs[generator.randrange(len(jobs))] = large_job(number)  # A freed object's id may recur.
        job = replace(generator.choice(jobs), sampling=generator.choice(jobs).sampling)
        assert decoder.decode(encoder.encode([job]).commands[0]) == job
    assert len(decoder._slots) == NUM_SLOTS


def test_a_shared_prompt_has_the_hashes_of_each_jobs_own_scope_and_output():
    prompt = SharedPrompt(range(40))
    for scope, generated in [(b"a", []), (b"a", [7] * 30), (b"a", [8] * 9), (b"b", [])]:
        sequence = Sequence(Job(0, prompt, generated, SamplingParams(99), cache_scope=scope))
        assert sequence.block_hashes == hash_blocks(scope, [*prompt, *generated])


def test_the_choices_of_a_request_are_hashed_once_and_reply_as_they_do_alone(server, monkeypatch):
    hashed = []
    monkeypatch.setattr(
        shared_values, "hash_blocks", lambda *each: hashed.append(each) or hash_blocks(*each)
    )
    bias = dict.fromkeys(range(200, 320), 9.5)
    body = {"prompt": random_prompt(100, 16), "max_tokens": 5, "logit_bias": bias, "logprobs": 0}

    def logprobs(**options):
        choices = json.loads(server.http("/v1/completions", body | options)[2])["choices"]
        return [choice["logprobs"]["token_logprobs"] for choice in choices]

    together = logprobs(n=6, seed=0)

    assert 1 <= len(hashed) <= len(server.workers)
    assert together == [logprobs(seed=seed)[0] for seed in range(6)]


def test_a_shared_bias_is_read_once_and_stop_tokens_stay_barred():
    class Counting(SharedBias):
        reads = 0

        def values(self):
            self.reads += 1
            return super().values()

    bias = Counting({1: 0.1, 2: 100})
    sampling = SamplingParams(9, min_tokens=1, logit_bias=bias, stop_token_ids=frozenset({2, 3}))
    rows = [SamplingRow(sampling, position, 1, [5]) for position in (0, 1)]

    for _ in range(3):
        logits = add_biases(torch.zeros(2, 4), rows)

    assert logits.equal(torch.tensor([[0, 0.1, -torch.inf, -torch.inf], [0, 0.1, 100, 0]]))
    assert bias.reads == 1


@pytest.mark.parametrize(
    "limit", [(worker, "_YIELD_AFTER_S", 0), (connection, "_MESSAGE_TOKENS", 1)], ids=lambda x: x[1]
)
def test_the_event_loop_gets_a_turn_between_large_jobs(split, monkeypatch, limit):
    monkeypatch.setattr(worker, "_YIELD_AFTER_S", 60)
    monkeypatch.setattr(*limit)
    scheduler, order = split.workers["prefill-0"].engine.scheduler, []
    admit = scheduler.admit

    def recording(job):
        order.append("job")
        asyncio.get_running_loop().call_soon(order.append, "turn")
        return admit(job)

    monkeypatch.setattr(scheduler, "admit", recording)

    assert split.http("/v1/completions", {"prompt": [5, 6], "n": 4, "max_tokens": 1})[0] == 200
    assert order == ["job", "turn"] * 4
