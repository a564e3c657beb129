"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Callable

import numpy as np
import torch

from phasesplit.engine.execution.runtime import upload
from phasesplit.engine.scheduling.sequence import ScheduledChunk

# A whole chunk's logits would take more memory than the rest of its step.
_GROUP_ROWS = 64


def _scored_tokens(chunk: ScheduledChunk) -> int:
    """How many of the slice's rows predict a token of the prompt, if that is wanted."""
    job = chunk.sequence.job
    if job.sampling.prompt_logprobs is None or job.generated_ids:
        return 0
    return max(0, min(chunk.end, len(job.prompt_ids) - 1) - chunk.start)


def score(
    chunk: ScheduledChunk, first_row: int, logits_of: Callable[[range], torch.Tensor]
) -> list[torch.Tensor]:
    """Start to download rows in the form of `SampledToken.prompt_scores`."""
    offsets, groups = range(_scored_tokens(chunk)), []
    for group in (offsets[start : start + _GROUP_ROWS] for start in offsets[::_GROUP_ROWS]):
        rows = range(first_row + group.start, first_row + group.stop)
        logprobs = logits_of(rows).float().log_softmax(1)
        next_ids = [chunk.sequence.token_ids[chunk.start + 1 + offset] for offset in group]
        own = logprobs.gather(1, upload(np.array(next_ids, np.int64), logprobs.device)[:, None])
        top = logprobs.topk(min(chunk.sampling.prompt_logprobs or 0, logprobs.shape[1]))
        scores = torch.cat([own, top.values, top.indices.float()], 1)
        groups.append(scores.to("cpu", non_blocking=True))
    return groups
