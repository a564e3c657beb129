"""Converts traffic to a number of fully busy workers, by the workers' measured step times.

The result does not depend on how many workers there are now. A count of running streams would:
with fewer workers steps are longer, so each reply lasts longer and more streams run at once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from router.scheduling.autoscaling.traffic import Traffic
from router.scheduling.cluster_state import Slo
from router.scheduling.policies.adaptive import step_limits
from router.scheduling.worker_state import Role, WorkerState

Load = dict[Role, float]
"""For prefill and for decode: the number of workers that the phase would keep fully busy."""

_MAX_REFUSED_RATIO = 1.0
"""Refused calls count up to this multiple of the admitted ones, since many of them are retries."""
_WAIT_TAIL = 3.0
"""ln(20): one request in 20 waits longer than this multiple of the mean wait."""
_WAIT_TTFT_SHARE = 0.5


class Capacity(NamedTuple):
    """What a typical worker of each pool can do."""

    prefill_share: float
    """The share of a full prefill step that goes to its tokens, and not to its fixed cost."""
    decode_tokens_per_s: float

    @classmethod
    def of(
        cls, prefill: WorkerState, decode_pool: Sequence[WorkerState], slo: Slo, history: Traffic
    ) -> "Capacity":
        context_tokens = max(1, history.context_tokens // max(1, history.generated_tokens))
        tokens_per_s = partial(_decode_tokens_per_s, slo=slo, context_tokens=context_tokens)
        return cls(_prefill_share(prefill, slo), tokens_per_s(_typical(decode_pool, tokens_per_s)))

    def served(self, traffic: Traffic) -> Load:
        return self._load(traffic.served_prefill_s, traffic.generated_tokens, traffic.duration_s)

    def offered(self, traffic: Traffic) -> Load:
        """The load if no request had had to wait, or been refused."""
        factor = 1 + min(traffic.refusals / max(1, traffic.arrivals), _MAX_REFUSED_RATIO)
        prefill_s, tokens = traffic.offered_prefill_s * factor, traffic.offered_tokens * factor
        return self._load(prefill_s, tokens, traffic.duration_s)

    def _load(self, prefill_s: float, tokens: float, duration_s: float) -> Load:
        return {
            Role.PREFILL: prefill_s / self.prefill_share / duration_s,
            Role.DECODE: tokens / self.decode_tokens_per_s / duration_s,
        }


def typical_at_prefill(workers: Sequence[WorkerState], slo: Slo) -> WorkerState:
    return _typical(workers, lambda w: _prefill_share(w, slo) / w.cost_model.prefill_token_s)


def spare_workers(traffic: Traffic, slo: Slo) -> float:
    """The idle prefill capacity that keeps chance bursts within the TTFT target.

    In a busy M/G/c queue with service time S, waits are about exponential with the mean
    E[S^2] / (2 E[S]), divided by the number of workers beyond the load.
    """
    if not traffic.offered_prefill_s:
        return 0.0
    residual_s = traffic.squared_prefill_s2 / (2 * traffic.offered_prefill_s)
    spare = _WAIT_TAIL * residual_s / (slo.ttft_s * _WAIT_TTFT_SHARE)
    return min(spare, traffic.offered_prefill_s / traffic.duration_s)  # A quiet one has no queue.


def _typical(workers: Sequence[WorkerState], speed: Callable[[WorkerState], float]) -> WorkerState:
    """The median of these workers, or the first and oldest if that is faster.

    Slow first steps linger in a worker's cost model. When most workers are new, the median would
    call for still more of them.
    """
    median = sorted(workers, key=speed)[(len(workers) - 1) // 2]
    return max(median, workers[0], key=speed)


def _prefill_share(worker: WorkerState, slo: Slo) -> float:
    model = worker.cost_model
    limit_s = step_limits(slo, worker.warm_up_cost_model).prefill_step_s
    budget_s = model.prefill_budget_s(limit_s, model.step_s)
    chunk_s = min(budget_s, worker.step_tokens * model.prefill_token_s)
    return chunk_s / max(chunk_s + model.step_s, model.launch_floor_s)


def _decode_tokens_per_s(worker: WorkerState, slo: Slo, context_tokens: int) -> float:
    """Its throughput with the largest batch that fits the ITL target and its KV pool."""
    model = worker.cost_model
    stream_s = model.decode_s(1, context_tokens) - model.step_s
    allowed_s = slo.itl_s / model.tail_factor - model.step_s
    if allowed_s < stream_s:  # No number of workers would meet the target.
        allowed_s = model.step_s
    fitting = worker.total_blocks / max(1, worker.rules.blocks_to_decode(context_tokens))
    streams = max(1, min(allowed_s / stream_s, fitting, worker.max_sequences))
    return streams / (model.step_s + streams * stream_s)
