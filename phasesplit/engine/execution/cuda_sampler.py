"""The sampler for GPUs. It gives the results of `sampler.py`, for a whole batch at once.

The number of launches does not grow with the batch, except at the first step of a sequence with
penalties, which counts its earlier tokens. So does each position after a draft token.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from phasesplit.core.step_io import MAX_SEQUENCES, SamplingRow
from phasesplit.engine.execution.runtime import upload
from phasesplit.engine.execution.sampler import GREEDY_BELOW, Logprobs, SamplerOutput, add_biases
from phasesplit.kernels.cuda import sampling


class CudaSampler:
    def __init__(self, max_sequences: int = MAX_SEQUENCES) -> None:
        self._max_sequences = max_sequences
        self._token_counts = torch.empty(0, 0)
        """For penalties: a row for each recent sequence, as `penalize_and_mask` describes it."""
        self._counted: OrderedDict[tuple[int, int], tuple[int, int]] = OrderedDict()
        """By `_key`, least recently used first: its row of counts, and its last position."""

    def __call__(
        self, logits_of: Callable[[slice], Tensor], rows: Sequence[SamplingRow], last_ids: Tensor
    ) -> SamplerOutput:
        logits = logits_of(slice(None))
        logprobs = Logprobs(logits, rows, max((r.sampling.logprobs or 0 for r in rows), default=0))
        if any(row.sampling.has_penalty or row.token_mask for row in rows):
            logits = self._penalize_and_mask(logits, rows, last_ids)
        logits = add_biases(logits, rows)
        parameters = np.array([_parameters(row) for row in rows], np.float32)
        return logprobs.with_tokens(sampling.choose(logits, upload(parameters, logits.device)))

    def _penalize_and_mask(
        self, logits: Tensor, rows: Sequence[SamplingRow], last_ids: Tensor
    ) -> Tensor:
        device, vocabulary = logits.device, logits.shape[1]
        if self._token_counts.shape[1] != vocabulary:
            shape = (self._max_sequences, vocabulary)
            self._token_counts = torch.empty(shape, dtype=torch.int32, device=device)
        for row in rows:  # First, so that no row of this step is evicted for another.
            if _key(row) in self._counted:
                self._counted.move_to_end(_key(row))
        penalties: list[float] = []
        indices: list[int] = []
        masks: list[bytes] = []
        for row in rows:
            each = row.sampling
            penalties += [each.repetition_penalty, each.frequency_penalty, each.presence_penalty]
            counts_row = self._counts_row(row) if each.has_penalty else -1
            indices += [counts_row, len(masks) if row.token_mask else -1, row.position > 0]
            if row.token_mask:
                masks.append(row.token_mask)
        packed_masks = np.frombuffer(bytearray().join(masks or [b"\0"]), np.uint8)
        return sampling.penalize_and_mask(
            logits,
            upload(np.array(penalties, np.float32), device),
            upload(np.array(indices, np.int32), device),
            last_ids,
            self._token_counts,
            upload(packed_masks.reshape(len(masks) or 1, -1), device),
        )

    def _counts_row(self, row: SamplingRow) -> int:
        """Return the row of counts for the tokens before the last, counting them if need be."""
        counts_row, position = self._counted.get(_key(row), (len(self._counted), -2))
        if counts_row == self._max_sequences:
            _, (counts_row, _) = self._counted.popitem(last=False)
        if position != row.position - 1 or row.draft_tokens:
            counts, earlier_ids = self._token_counts[counts_row], row.earlier_ids()
            ids = upload(np.array(earlier_ids, np.int64), counts.device)
            generated = ids[row.prompt_tokens :]
            counts.zero_().index_fill_(0, ids[: row.prompt_tokens], 1)
            counts.index_add_(0, generated, counts.new_full(generated.shape, 2))
        self._counted[_key(row)] = counts_row, row.position
        return counts_row


def _key(row: SamplingRow) -> tuple[int, int]:
    """Each position in a draft has its own counts, which include the draft tokens before it."""
    return row.sequence_id, row.draft_tokens


def _parameters(row: SamplingRow) -> tuple[float, ...]:
    """A row of parameters for `sampling.choose`."""
    each = row.sampling
    if each.temperature < GREEDY_BELOW:
        return 0, 0, 1, 0, 0
    return each.temperature, each.top_k, each.top_p, each.min_p, row.uniform()
