"""The sampler, in plain torch. It runs on the logits' device, and never waits for that device.

A row's token depends only on its own logits, options, seed and position. CPU workers use this
sampler, and it is the reference for `cuda_sampler.py`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from phasesplit.core.sampling import SampledToken, SamplingParams, TokenLogprob
from phasesplit.core.shared_values import SharedBias
from phasesplit.core.step_io import MAX_SEQUENCES, SamplingRow
from phasesplit.engine.execution.runtime import upload

# Below this, dividing by the temperature overflows, and the choice is the greedy one anyway.
GREEDY_BELOW = 1e-5
# Sampling makes several copies of its rows. A few at a time stay small and in the CPU's cache.
_CPU_GROUP_ROWS = 8
# A full batch's logits take 50 MB or more. This many rows still share one read of the weights.
_CPU_LOGIT_ROWS = 40


class SamplerOutput(NamedTuple):
    token_ids: Tensor
    logprobs: Tensor
    """For each row that asked for logprobs: the sampled token's, and then the likeliest tokens'."""
    top_token_ids: Tensor

    def start_download(self) -> "SamplerOutput":
        """Start copying to the host. The copies are valid once the step is done."""
        return SamplerOutput._make(tensor.to("cpu", non_blocking=True) for tensor in self)

    def read(self, rows: Sequence[SamplingRow]) -> list[SampledToken]:
        asked = zip(self.logprobs.tolist(), self.top_token_ids.tolist(), strict=True)
        sampled = []
        for row, token_id in zip(rows, self.token_ids.tolist(), strict=True):
            logprob = None
            if row.sampling.logprobs is not None:
                (own, *others), ids = next(asked)
                top = dict(zip(ids[: row.sampling.logprobs], others, strict=False))
                logprob = TokenLogprob(token_id, own, top)
            sampled.append(SampledToken(token_id, logprob))
        return sampled


Sampler = Callable[[Callable[[slice], Tensor], Sequence[SamplingRow], Tensor], SamplerOutput]
"""The type of `sample`."""


class Logprobs:
    """The log-probabilities of the rows that ask for them, taken before logits are adjusted."""

    def __init__(self, logits: Tensor, rows: Sequence[SamplingRow], top_n: int) -> None:
        self._top_n = min(top_n, logits.shape[1])
        self._asked: Tensor | None = None
        if asking := [i for i, row in enumerate(rows) if row.sampling.logprobs is not None]:
            self._asked = _upload_like(logits, asking, np.int64)
            self._values = logits.index_select(0, self._asked).log_softmax(1, torch.float32)

    def with_tokens(self, token_ids: Tensor) -> SamplerOutput:
        if self._asked is None:
            no_logprobs = token_ids.new_empty(0, 1 + self._top_n, dtype=torch.float32)
            return SamplerOutput(token_ids, no_logprobs, token_ids.new_empty(0, self._top_n))
        top = self._values.topk(self._top_n)
        chosen = self._values.gather(1, token_ids.index_select(0, self._asked)[:, None])
        return SamplerOutput(token_ids, torch.cat([chosen, top.values], 1), top.indices)


def sample(
    logits_of: Callable[[slice], Tensor], rows: Sequence[SamplingRow], last_ids: Tensor
) -> SamplerOutput:
    """Choose a token for each row. This overwrites the logits that it is given."""
    top_n = max((row.sampling.logprobs or 0 for row in rows), default=0)
    if not last_ids.is_cpu or len(rows) <= _CPU_GROUP_ROWS:
        return _sample(logits_of(slice(None)), rows, last_ids, top_n)
    parts = []
    for held in _spans(len(rows), _CPU_LOGIT_ROWS):
        logits = logits_of(held)
        for group in _spans(len(logits), _CPU_GROUP_ROWS):
            parts += [_sample(logits[group], rows[held][group], last_ids[held][group], top_n)]
        del logits
    return SamplerOutput._make(map(torch.cat, zip(*parts, strict=True)))


def _spans(rows: int, rows_each: int) -> list[slice]:
    return [slice(row, row + rows_each) for row in range(0, rows, rows_each)]


def _sample(
    logits: Tensor, rows: Sequence[SamplingRow], last_ids: Tensor, top_n: int
) -> SamplerOutput:
    logits = logits.float()
    logprobs = Logprobs(logits, rows, top_n)
    _penalize(logits, rows, last_ids)
    logits = add_biases(logits, rows)
    _mask(logits, rows)
    token_ids = _argmax(logits)
    drawing = [index for index, row in enumerate(rows) if row.sampling.temperature >= GREEDY_BELOW]
    if drawing:
        drawn = _upload_like(logits, drawing, np.int64)
        weights = probabilities(logits.index_select(0, drawn), [rows[i].sampling for i in drawing])
        token_ids.index_copy_(0, drawn, _draw(weights, [rows[index] for index in drawing]))
    return logprobs.with_tokens(token_ids)


def probabilities(logits: Tensor, options: Sequence[SamplingParams]) -> Tensor:
    """Apply temperature, then zero what top-k, top-p and min-p exclude. Not renormalised."""

    def column(values: Sequence[float], dtype: Any = np.float32) -> Tensor:
        return _upload_like(logits, values, dtype)[:, None]

    weights = logits.div_(column([each.temperature for each in options])).softmax(1)
    vocabulary = weights.shape[1]
    if any(each.top_k or each.top_p < 1 for each in options):
        ranked = _sort_descending(weights)
        mass = ranked.cumsum(1, dtype=torch.float64)
        last = column([min(each.top_k or vocabulary, vocabulary) - 1 for each in options], np.int64)
        # A top-p of 1 must keep everything, even the tail that rounding hides from the sum.
        wanted = column([each.top_p if each.top_p < 1 else 2 for each in options])
        last = last.minimum(torch.searchsorted(mass, wanted * mass.gather(1, last)))
        weights.masked_fill_(weights < ranked.gather(1, last), 0)
    if any(each.min_p for each in options):
        floor = weights.amax(1, keepdim=True) * column([each.min_p for each in options])
        weights.masked_fill_(weights < floor, 0)
    return weights


def _draw(weights: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Sample each row by inverting its cumulative distribution."""
    uniform = [row.uniform() for row in rows]
    mass = weights.cumsum(1, dtype=torch.float64)
    target = mass[:, -1:] * _upload_like(weights, uniform, np.float64)[:, None]
    # The clamp matters only if a broken model gives NaN: the id must still be a token.
    return torch.searchsorted(mass, target, right=True)[:, 0].clamp_(max=weights.shape[1] - 1)


def _penalize(logits: Tensor, rows: Sequence[SamplingRow], last_ids: Tensor) -> None:
    """Repetition counts the prompt too. Presence and frequency count generated tokens only."""
    for index, row in enumerate(rows):
        options = row.sampling
        if not options.has_penalty:
            continue
        earlier_ids = _upload_like(logits, row.earlier_ids(), np.int64)
        ids = torch.cat([earlier_ids, last_ids[index : index + 1]])
        generated = ids[row.prompt_tokens :]
        counts = torch.zeros_like(logits[index])
        counts.index_add_(0, generated, torch.ones_like(generated, dtype=counts.dtype))
        counts, seen = counts.index_select(0, ids), logits[index].index_select(0, ids)
        penalty = options.repetition_penalty
        seen = torch.where(seen > 0, seen / penalty, seen * penalty)
        seen -= counts * options.frequency_penalty + counts.sign() * options.presence_penalty
        logits[index].scatter_(0, ids, seen)


def add_biases(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Apply `logit_bias`, and bar the stop tokens until `min_tokens`. May work in place."""
    places: list[NDArray[np.int64]] = []
    offsets: list[ArrayLike] = []
    for index, row in enumerate(rows):
        first, bias = index * logits.shape[1], row.sampling.logit_bias
        if bias:
            token_ids, values = (bias if isinstance(bias, SharedBias) else SharedBias(bias)).arrays
            places.append(np.add(token_ids, first))
            offsets.append(values)
        if row.position < row.sampling.min_tokens and row.sampling.stop_token_ids:
            places.append(_id_array(frozenset(row.sampling.stop_token_ids)) + first)
            offsets.append(np.full(len(places[-1]), -np.inf, np.float32))
    if places:
        # A stop token with a bias occurs twice. Its sum is -inf in either order.
        logits, device = logits.float(), logits.device
        logits.view(-1).index_add_(
            0, upload(np.concatenate(places), device), upload(np.concatenate(offsets), device)
        )
    return logits


@lru_cache(MAX_SEQUENCES)
def _id_array(token_ids: frozenset[int]) -> NDArray[np.int64]:
    return np.fromiter(token_ids, np.int64)


def _mask(logits: Tensor, rows: Sequence[SamplingRow]) -> None:
    for index, row in enumerate(rows):
        if row.token_mask:
            packed = np.frombuffer(row.token_mask, np.uint8)
            allowed = np.unpackbits(packed, count=logits.shape[1], bitorder="little")
            logits[index].masked_fill_(upload(allowed == 0, logits.device), -np.inf)


# On a CPU, NumPy's vectorized sort and argmax are many times quicker than torch's.
def _sort_descending(weights: Tensor) -> Tensor:
    if weights.is_cpu:
        return torch.from_numpy(np.sort(weights.numpy())).flip(1)
    return weights.sort(descending=True).values


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _upload_like(other: Tensor, values: Sequence[float], dtype: Any) -> Tensor:
    """Put the values on the same device as `other`."""
    return upload(np.array(values, dtype), other.device)
