"""The commands that the router sends to a worker, and the events that the worker reports.

These are plain values, so the simulators use them too. `rpc/link_commands.py` and
`rpc/worker_messages.py` put them on the wire.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, SampledToken, SamplingParams
from phasesplit.core.step_cost import StepCostModel, StepLimits


@dataclass(frozen=True)
class Job:
    """One worker's part in one attempt at a request. A split attempt has one on each worker."""

    attempt_id: int
    prompt_ids: Sequence[int]
    generated_ids: Sequence[int]
    """Output of earlier attempts. It is prefilled, but counts as output for penalties and limits.
    """
    sampling: SamplingParams
    prefill_only: bool = False
    """Stop after the first token, and hold the KV for a decode worker to fetch."""
    kv_source: str = ""
    """The address of the worker to fetch the KV from. If empty, this worker prefills."""
    cache_scope: bytes = b""
    """The root of the job's block hashes. If empty, the job does not use the prefix cache."""
    is_redundant_copy: bool = False
    """The other worker caches this KV too, so this worker may evict it early."""
    tenant: bytes = b""
    donor_id: int | None = None
    """In a migration: an attempt at the same request on this worker, whose blocks it shares."""
    tiles: Sequence[Tile] = ()
    """The prompt's image tiles, in order. The files follow in an `Images` command."""
    kv_follower_ports: Sequence[int] = ()
    """If `kv_source` is tensor-parallel: the ports of its ranks after the first, on its host."""


@dataclass(frozen=True)
class Images:
    """The image files of a job, sent to the worker that prefills it once the job is accepted."""

    attempt_id: int
    files: Sequence[bytes]


@dataclass(frozen=True)
class Cancel:
    """Abort a job, because its caller left or its attempt failed."""

    attempt_id: int


@dataclass(frozen=True)
class Release:
    """Free a job that succeeded: its KV has been handed off, or its reply is complete."""

    attempt_id: int


Command = Job | Images | Cancel | Release | StepLimits


@dataclass(frozen=True)
class Accepted:
    """The worker has allocated the job's KV blocks."""

    attempt_id: int


@dataclass(frozen=True)
class Token:
    attempt_id: int
    position: int
    """The token's index in the reply."""
    sampled: SampledToken
    finish_reason: FinishReason | None


class KvLink(NamedTuple):
    """How one hand-off travelled."""

    source: str
    """The sender's address."""
    transport: str
    took_s: float
    """Its time, without the waits for the prefill."""


@dataclass(frozen=True)
class KvReceived:
    """The decode worker has the KV and has verified it, so the prefill worker may free its copy."""

    attempt_id: int
    kv_bytes: int
    link: KvLink | None = None


class EndReason(IntEnum):
    FINISHED = 0
    CANCELLED = 1
    NO_CAPACITY = 2
    """The worker had too few free blocks or sequence slots. The router tries again."""
    PREEMPTED = 3
    TRANSFER_FAILED = 4
    INVALID_GRAMMAR = 5
    """The grammar failed, as it would on any worker, so the request is not retried."""
    FAILED = 6
    """The worker failed at something that only this job needed, such as encoding an image."""


@dataclass(frozen=True)
class Ended:
    """The last event of every job, sent once its blocks are free."""

    attempt_id: int
    reason: EndReason
    detail: str = ""


Event = Accepted | Token | KvReceived | Ended


class WorkerLoad(NamedTuple):
    """The work that a worker holds, or one job's share of that."""

    blocks: int = 0
    sequences: int = 0
    num_prefills: int = 0
    """Sequences whose prefill has not finished."""
    prefill_tokens: int = 0
    """The backlog: their tokens that could be computed now, but are in no step yet."""
    prefill_s: float = 0.0
    """The predicted time to compute them."""
    num_decodes: int = 0
    """Sequences that decode on this worker, now or once their KV is ready."""
    decode_context_tokens: int = 0
    num_running_decodes: int = 0
    """Those of them that are already decoding."""


class WorkerCounts(NamedTuple):
    """The work that speculation and the KV tier have saved or spent."""

    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    kv_tier_loaded_tokens: int = 0

    def plus(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts._make(map(operator.add, self, other))


NO_COUNTS = WorkerCounts()


class TierReport(NamedTuple):
    """The changes to a worker's KV tier."""

    tier_id: str
    """Equal for the workers that share the tier."""
    load_token_s: float
    """The time to load one token's KV."""
    added_hashes: Sequence[int] = ()
    removed_hashes: Sequence[int] = ()


@dataclass(frozen=True)
class Report:
    """The events since the last report, and the worker's state after them."""

    events: Sequence[Event]
    load: WorkerLoad
    cost_model: StepCostModel
    cached_blocks: int = 0
    """Blocks in the prefix cache that no sequence is using."""
    # The short hashes of the prefix cache's blocks whose state has changed, by their new state.
    idle_hashes: Sequence[int] = ()
    used_hashes: Sequence[int] = ()
    """A sequence holds these blocks, so another can share them without taking a free one."""
    removed_hashes: Sequence[int] = ()
    backlog_tokens: Mapping[int, int] = field(default_factory=dict)
    """Each job's part of `load.prefill_tokens`, by attempt id."""
    counts: WorkerCounts = NO_COUNTS
    """Since the last report."""
    tier: TierReport | None = None
