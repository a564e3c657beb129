"""The GPU sampler against the torch one, which test_sampler.py compares with transformers."""

import math
import random
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from phasesplit.core.errors import StartupError
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.cuda_sampler import CudaSampler
from phasesplit.engine.execution.sampler import probabilities, sample
from phasesplit.engine.startup.sampler_check import check_sampler
from phasesplit.kernels.cuda import sampling

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
VOCABULARY = 20_003  # Three of the kernel's blocks, the last one ragged.
FILTERS = [
    {"temperature": 0},
    {},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_p": 0},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 10**6},
    {"min_p": 0.05},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.01},
]


def random_logits(rows, seed=0, vocabulary=VOCABULARY):
    return 4 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(seed))


def run(sampler, logits, rows, device=DEVICE):
    last_ids = torch.tensor([row.token_ids[-1] for row in rows], dtype=torch.int32, device=device)
    return sampler(logits.to(device, copy=True).__getitem__, rows, last_ids).read(rows)


def token_ids(sampler, logits, rows, device=DEVICE):
    return [each.token_id for each in run(sampler, logits, rows, device)]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_each_token_is_where_the_cumulative_probability_passes_the_random_number(options):
    logits = random_logits(4)
    rows = [
        SamplingRow(SamplingParams(1, seed=seed, **options), 0, 1, [0])
        for seed in range(len(logits))
    ]
    for row, row_logits, token in zip(
        rows, logits, token_ids(CudaSampler(), logits, rows), strict=True
    ):
        if options.get("temperature") == 0:
            assert token == row_logits.argmax()
            continue
        weights = probabilities(row_logits[None].clone(), [row.sampling])[0].double()
        weights /= weights.sum()
        assert weights[token] > 0
        assert weights[:token].sum() - 1e-5 <= row.uniform() <= weights[: token + 1].sum() + 1e-5


@pytest.mark.parametrize(("uniform", "expected"), [(0, 9000), (1, 17_000)])
def test_the_extreme_random_numbers_give_no_filtered_token(uniform, expected):
    logits = torch.zeros(1, VOCABULARY, device=DEVICE)
    logits[0, [9000, 17_000]] = 1
    parameters = torch.tensor([[1.0, 2, 1, 0, uniform]], device=DEVICE)
    assert sampling.choose(logits, parameters).tolist() == [expected]


def test_penalties_follow_sequences_that_come_go_and_pause():
    sampler, chance = CudaSampler(max_sequences=3), random.Random(0)
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    sequences = [[chance.randrange(12) for _ in range(4)] for _ in range(5)]
    for step in range(40):
        rows = [
            SamplingRow(
                SamplingParams(99, temperature=0, **options), len(ids) - 4, 4, ids, b"", number
            )
            for number, ids in chance.sample(list(enumerate(sequences)), chance.randint(1, 3))
        ]
        logits = random_logits(len(rows), step, vocabulary=12) / 4
        expected = token_ids(sample, logits, rows, "cpu")
        assert token_ids(sampler, logits, rows) == expected
        for row, token in zip(rows, expected, strict=True):
            row.token_ids.append(token)


def test_penalties_count_a_draft_for_its_own_positions_only():
    sampler, chance = CudaSampler(max_sequences=4), random.Random(0)
    options = SamplingParams(99, temperature=0, frequency_penalty=0.7, repetition_penalty=1.3)
    ids = [chance.randrange(12) for _ in range(4)]
    for step in range(25):
        draft = [chance.randrange(12) for _ in range(chance.randint(0, 3))]
        rows = [
            SamplingRow(options, len(ids) - 4 + count, 4, ids + draft[:count], b"", 0, count)
            for count in range(len(draft) + 1)
        ]
        logits = random_logits(len(rows), step, vocabulary=12) / 4
        assert token_ids(sampler, logits, rows) == token_ids(sample, logits, rows, "cpu")
        ids += [*draft[: chance.randint(0, len(draft))], chance.randrange(12)]


def test_masks_biases_and_logprobs_in_one_batch():
    logits = random_logits(4)
    mask = random.Random(0).randbytes(-(-VOCABULARY // 32) * 4)
    best = logits.argmax(1).tolist()
    kinds = [
        ({"logprobs": 3}, mask),
        ({"logit_bias": {best[1]: -100}, "logprobs": 0}, b""),
        ({"min_tokens": 5, "stop_token_ids": {best[2]}}, b""),
        ({}, bytes(255 - byte for byte in mask)),
    ]
    rows = [
        SamplingRow(SamplingParams(9, temperature=0, **each), 0, 1, [0], mask)
        for each, mask in kinds
    ]
    actual, expected = run(CudaSampler(), logits, rows), run(sample, logits, rows, "cpu")
    assert [each.token_id for each in actual] == [each.token_id for each in expected]
    assert actual[0].logprob.top == pytest.approx(expected[0].logprob.top, abs=1e-4)
    assert actual[1].logprob.logprob == pytest.approx(expected[1].logprob.logprob, abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 2, "top_p": 0.5}])
@pytest.mark.parametrize("logits", [[math.nan] * 3, [-math.inf] * 3, [1e38, -1e38, math.inf]])
def test_extreme_logits_still_give_a_token(logits, options):
    rows = [SamplingRow(SamplingParams(1, **options), 0, 1, [0])]
    assert token_ids(CudaSampler(), torch.tensor([logits]), rows)[0] in range(3)


def test_the_start_up_check_passes_and_catches_a_sampler_that_ignores_masks():
    def careless(logits_of, rows, last_ids):
        return sample(logits_of, [row._replace(token_mask=b"") for row in rows], last_ids)

    check_sampler(CudaSampler(), DEVICE, torch.float16, 1000)
    with pytest.raises(StartupError, match="The sampling kernel is wrong"):
        check_sampler(careless, DEVICE, torch.float16, 1000)


def test_a_step_takes_the_same_operations_for_8_rows_and_256(monkeypatch):
    counts = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            counts[function] += 1
            return function(*arguments, **options or {})

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: counts.update(["kernel"])

    monkeypatch.setattr(sampling, "_choose", Kernel())
    monkeypatch.setattr(sampling, "_penalize_and_mask", Kernel())
    options = {"top_k": 9, "top_p": 0.9, "min_p": 0.1, "frequency_penalty": 1, "logprobs": 3}
    options = SamplingParams(9, **options, logit_bias={4: 1}, min_tokens=9, stop_token_ids={2})

    def operations(count):
        # A meta tensor has no values, so anything that would wait for a GPU raises here.
        sampler, logits = CudaSampler(), torch.empty(count, 64, device="meta")
        last_ids = torch.empty(count, dtype=torch.int32, device="meta")
        for position in (1, 2):  # A sequence's first step also counts its tokens.
            rows = [
                SamplingRow(options, position, 2, [5, 6, 7], b"\1" * 8, each)
                for each in range(count)
            ]
            counts.clear()
            with Count():
                sampler(logits.__getitem__, rows, last_ids)
        return counts.copy()

    assert operations(8) == operations(256)
    assert counts["kernel"] == 2
