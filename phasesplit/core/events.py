"""What the router asks of a worker and what the worker reports, apart from any wire format."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepLimits


@dataclass(frozen=True)
class Job:
    """One worker's part in one attempt at a request."""

    attempt_id: int
    prompt_ids: Sequence[int]
    generated_ids: Sequence[int]
    """Tokens from earlier attempts. Penalties and limits depend on where the prompt ended."""
    sampling: SamplingParams
    prefill_only: bool = False
    """Stop after one token and hold the KV for another worker."""
    kv_source: str = ""
    """The address to fetch the KV from, instead of computing it."""
    cache_scope: bytes = b""
    """Whose blocks it may share. If empty, it neither reads the cache nor adds to it."""
    is_redundant_copy: bool = False
    """The other worker keeps this KV, so here it may be evicted early."""
    tenant: bytes = b""
    virtual_time: float = 0.0
    """As in `fairness.priority`. Minus infinity goes before every tenant."""
    tiles: Sequence[Tile] = ()
    """In order. Their images follow once the job is accepted, if this worker computes it."""


@dataclass(frozen=True)
class Images:
    attempt_id: int
    files: Sequence[bytes]


@dataclass(frozen=True)
class Cancel:
    attempt_id: int


Command = Job | Images | Cancel | StepLimits


@dataclass(frozen=True)
class Accepted:
    attempt_id: int


@dataclass(frozen=True)
class Token:
    attempt_id: int
    position: int
    """Counted from the end of the prompt."""
    sampled: SampledToken
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class KvReceived:
    attempt_id: int
    kv_bytes: int


class EndReason(IntEnum):
    FINISHED = 0
    CANCELLED = 1
    NO_CAPACITY = 2
    PREEMPTED = 3
    TRANSFER_FAILED = 4
    INVALID_GRAMMAR = 5
    """Its grammar failed, as it would on any worker."""
    FAILED = 6
    """By the worker's own fault."""


@dataclass(frozen=True)
class Ended:
    """The last event of every job, sent once its blocks are free."""

    attempt_id: int
    reason: EndReason
    detail: str = ""


Event = Accepted | Token | KvReceived | Ended


class WorkerLoad(NamedTuple):
    """What a worker has taken on, or one job's part of that."""

    blocks: int = 0
    sequences: int = 0
    num_prefills: int = 0
    """Still to be computed there."""
    prefill_tokens: int = 0
    prefill_s: float = 0.0
    num_decodes: int = 0
    """Sequences that generate there, now or once they have their KV."""
    decode_context_tokens: int = 0
    num_running_decodes: int = 0
    """Those of them that have begun."""


@dataclass(frozen=True)
class Report:
    """The events since the last report, and the worker's state after them."""

    events: Sequence[Event]
    load: WorkerLoad
    cost_model: StepCostModel
    cached_blocks: int = 0
    """Kept for reuse, and held by no sequence."""
    added_hashes: Sequence[int] = ()
    removed_hashes: Sequence[int] = ()
