"""A request's state in the router, across all its attempts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from phasesplit.core.errors import PhasesplitError
from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, SampledToken, SamplingParams
from router.scheduling.cluster_state import WorkerState
from router.scheduling.placement import Demand, Placement

Stage = Literal["queue_s", "prefill_s", "transfer_s", "decode_s"]

_MAX_FAILED_TRANSFERS = 2


@dataclass(eq=False)
class Request:
    prompt_ids: list[int]
    sampling: SamplingParams
    on_change: Callable[[], None]
    """Called when there is a new token or an error."""
    tenant: bytes = b""
    cache_scope: bytes = b""
    short_hashes: Sequence[int] = ()
    tiles: Sequence[Tile] = ()
    image_files: Sequence[bytes] = ()
    virtual_time: float = 0.0
    priority: float = 0.0
    new_tokens: int = 0
    """Of its prompt, those that no worker had when it arrived."""
    cached_tokens: int = 0
    first_cached_tokens: int = 0
    """What its first attempt was expected to find."""
    tokens: list[SampledToken] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: PhasesplitError | None = None
    attempt: "Attempt | None" = None
    """The latest, which may be over."""
    recoveries: int = 0
    crashes: int = 0
    """Of workers that were computing it, since it last made headway."""
    failed_transfers: int = 0
    seconds_in: dict[Stage, float] = field(default_factory=dict)
    stage: Stage | None = None
    stage_began_s: float = 0.0
    unservable_since_s: float | None = None

    @property
    def demand(self) -> Demand:
        prompt_tokens = len(self.prompt_ids)
        lengths = (prompt_tokens + len(self.tokens), prompt_tokens + self.sampling.max_tokens)
        return Demand(*lengths, self.failed_transfers < _MAX_FAILED_TRANSFERS, self.short_hashes)

    @property
    def is_resubmitted(self) -> bool:
        return self.virtual_time == -math.inf

    def resume_after(self, token_ids: Sequence[int]) -> None:
        self.tokens = [SampledToken(token_id) for token_id in token_ids]
        if token_ids:
            self.finish_reason = self.sampling.finish_reason(token_ids[-1], len(token_ids) - 1)

    def enter(self, stage: Stage | None, now_s: float) -> None:
        if self.stage:
            spent_s = now_s - self.stage_began_s
            self.seconds_in[self.stage] = self.seconds_in.get(self.stage, 0.0) + spent_s
        self.stage, self.stage_began_s = stage, now_s


@dataclass(eq=False)
class Attempt:
    id: int
    placement: Placement
    generated_ids: list[int]
    assigned_workers: list[WorkerState] = field(default_factory=list)
    """The workers that have been sent a job and have not ended it."""
    kv_bytes: int = 0
    has_kv: bool = False
    fetched_tokens: int = 0

    def __post_init__(self) -> None:
        self.prefill, self.decode = self.placement.prefill, self.placement.decode

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode

    def needs(self, worker: WorkerState) -> bool:
        return worker is self.decode or (worker is self.prefill and not self.has_kv)
