"""Prompt logprobs: the log-probability of each prompt token, given those before it."""

from collections.abc import Callable

import numpy as np
import torch

from phasesplit.core.step_io import ChunkInput
from phasesplit.engine.execution.runtime import upload

# The logits of a whole chunk would take more memory than the rest of its step.
_GROUP_ROWS = 64


def score_prompt(
    chunk: ChunkInput, first_row: int, logits_of: Callable[[range], torch.Tensor]
) -> list[torch.Tensor]:
    """Return groups of rows as in `SampledToken.prompt_scores`, valid once the step is done."""
    groups = []
    for start in range(0, len(chunk.scored_ids), _GROUP_ROWS):
        next_ids = np.array(chunk.scored_ids[start : start + _GROUP_ROWS], np.int64)
        rows = range(first_row + start, first_row + start + len(next_ids))
        logprobs = logits_of(rows).float().log_softmax(1)
        own = logprobs.gather(1, upload(next_ids, logprobs.device)[:, None])
        top = logprobs.topk(min(chunk.num_top_logprobs, logprobs.shape[1]))
        scores = torch.cat([own, top.values, top.indices.float()], 1)
        groups.append(scores.to("cpu", non_blocking=True))
    return groups
