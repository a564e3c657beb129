"""Compares a sampler with the reference at start-up, on the real device and vocabulary."""

from typing import Any

import torch

from phasesplit.core.errors import StartupError
from phasesplit.core.sampling import SamplingParams
from phasesplit.core.step_io import SamplingRow
from phasesplit.engine.execution.sampler import Sampler, sample

_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 3},
    {"top_p": 0.6},
    {"min_p": 0.3, "logprobs": 2},
    {"temperature": 0, "repetition_penalty": 2.0},
    {"top_k": 20, "top_p": 0.8, "frequency_penalty": 1.0, "presence_penalty": 0.5},
    {"logit_bias": {0: 30.0}},
)


def check_sampler(
    sampler: Sampler, device: torch.device, dtype: torch.dtype, vocabulary: int
) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(len(_OPTIONS), vocabulary, generator=generator)
    # A few tokens hold all the probability, so that no draw is close enough for rounding to decide.
    likely = torch.randperm(vocabulary, generator=generator)[:8]
    logits[:, likely] += 25
    logits, token_ids = logits.to(dtype), likely[:4].tolist()
    last_ids = torch.full((len(_OPTIONS),), token_ids[-1], dtype=torch.int32)
    even_tokens = b"\x55" * -(-vocabulary // 8)
    # The first five rows also run alone. They adjust no logits, which takes other kernels.
    for count, mask in ((5, b""), (len(_OPTIONS), b""), (len(_OPTIONS), even_tokens)):
        rows = [
            # Negative ids are no real sequence's.
            SamplingRow(SamplingParams(9, seed=index, **options), 2, 2, token_ids, mask, -1 - index)
            for index, options in enumerate(_OPTIONS[:count])
        ]
        on_device = logits[:count].to(device, copy=True), last_ids[:count].to(device)
        actual = sampler(on_device[0].__getitem__, rows, on_device[1]).token_ids.tolist()
        expected = sample(logits[:count].clone().__getitem__, rows, last_ids).token_ids.tolist()
        if actual != expected:
            raise StartupError(
                f"The sampling kernel is wrong on {device}: it chose the tokens {actual}, and the "
                f"reference {expected}. Please report this. Until then, use --kernels reference."
            )
