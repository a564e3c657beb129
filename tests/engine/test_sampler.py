"""Sampling agrees with the formulas and with transformers' logits processors."""

import math
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, strategies

from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.sampler import probabilities, sample

LOGITS = [2.0, 1.0, 0.1]


def distribution(logits, **options):
    weights = probabilities(torch.tensor([logits]), [SamplingParams(1, **options)])[0]
    return weights / weights.sum()


def choices(logits, rows, last_ids):
    return sample(logits.__getitem__, rows, last_ids)


def choose(logits, history=(0,), prompt_tokens=1, **options):
    position = len(history) - prompt_tokens
    rows = [
        SamplingRow(
            SamplingParams(9, **{"temperature": 0, **options}),
            position,
            prompt_tokens,
            history[:-1],
        )
    ]
    logits = torch.tensor([logits])
    (sampled,) = choices(logits, rows, torch.tensor(history[-1:], dtype=torch.int32)).read(rows)
    return sampled, logits[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.66, 0.24, 0.10]),
        ({"temperature": 0.5}, [0.86, 0.12, 0.02]),
        ({"top_k": 2}, [0.73, 0.27, 0]),
        ({"top_p": 0.8}, [0.73, 0.27, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"min_p": 0.2}, [0.73, 0.27, 0]),
        ({"top_k": 99}, [0.66, 0.24, 0.10]),
    ],
)
def test_known_distributions_are_computed_and_drawn_from(options, expected):
    assert distribution(LOGITS, **options).tolist() == pytest.approx(expected, abs=0.005)
    rows = [
        SamplingRow(SamplingParams(1, seed=draw % 100, **options), draw // 100, 1, ())
        for draw in range(10**4)
    ]
    drawn = choices(torch.tensor([LOGITS] * len(rows)), rows, torch.zeros(len(rows))).token_ids
    counts = Counter(drawn.tolist())
    assert [counts[token] / len(rows) for token in range(3)] == pytest.approx(expected, abs=0.02)
    assert all(expected[token] for token in counts)


@given(strategies.integers(0, 10**6))
def test_filters_compose_as_in_transformers(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(1, 200, generator=generator) * 2
    temperature, top_p, min_p, share = (torch.rand(4, generator=generator) + 0.01).tolist()
    top_k, top_p, min_p = int(share * 100) + 1, min(top_p, 1), min_p / 10
    expected = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature + 0.3),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )(None, logits.clone()).softmax(1)[0]
    options = {"temperature": temperature + 0.3, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    torch.testing.assert_close(distribution(logits[0].tolist(), **options), expected)


def test_penalties_and_bias_follow_their_formulas():
    # The prompt is [0, 1], and [2, 2, 3] have been generated.
    _, logits = choose(
        [2.0, -2.0, 4.0, 1.0, 1.0],
        history=[0, 1, 2, 2, 3],
        prompt_tokens=2,
        repetition_penalty=2,
        frequency_penalty=0.5,
        presence_penalty=0.25,
        logit_bias={4: 3.0},
    )
    assert logits.tolist() == [2 / 2, -2 * 2, 4 / 2 - 2 * 0.5 - 0.25, 1 / 2 - 0.5 - 0.25, 1 + 3]


@pytest.mark.parametrize(("generated", "expected"), [(1, 1), (2, 0)])
def test_a_stop_token_is_barred_until_min_tokens(generated, expected):
    options = {"min_tokens": 2, "stop_token_ids": {0}, "logit_bias": {0: 100}}
    assert choose(LOGITS, [1] * (1 + generated), **options)[0].token_id == expected


def test_logprobs_are_the_models_own_whatever_the_options():
    sampled, _ = choose(LOGITS, logprobs=2, logit_bias={2: 50}, temperature=0.5)
    total = math.log(sum(map(math.exp, LOGITS)))
    assert (sampled.token_id, sampled.logprob.logprob) == (2, pytest.approx(0.1 - total))
    assert sampled.logprob.top == pytest.approx({0: 2 - total, 1: 1 - total})


def test_a_row_is_sampled_alike_alone_and_among_other_kinds():
    kinds = [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"temperature": 0}, {"logprobs": 3}]
    kinds += [{"frequency_penalty": 1.0}, {"logprobs": 0, "logit_bias": {3: 5}}]
    rows = [
        SamplingRow(SamplingParams(9, seed=i, **kind), 2, 1, [1, 2])
        for i, kind in enumerate(kinds * 7)
    ]
    logits = torch.randn(len(rows), 50_001, generator=torch.Generator().manual_seed(0))
    last_ids = torch.full((len(rows),), 2)
    alone = [
        choices(logits[i : i + 1].clone(), [row], last_ids[:1]).read([row])[0]
        for i, row in enumerate(rows)
    ]
    assert choices(logits, rows, last_ids).read(rows) == alone


@pytest.mark.parametrize("options", [{"temperature": 1, "top_p": 0.5}, {"temperature": 1e-30}])
@pytest.mark.parametrize("logits", [[math.nan] * 3, [1e38, -1e38, 0.0]])
def test_extreme_logits_still_give_a_token(logits, options):
    assert choose(logits, **options)[0].token_id in range(3)
