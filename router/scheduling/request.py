"""A request's state in the router, across all its attempts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from phasesplit.core.errors import PhasesplitError
from phasesplit.core.images import Tile
from phasesplit.core.sampling import FinishReason, SampledToken, SamplingParams
from router.scheduling.placement import Demand, Placement
from router.scheduling.worker_state import WorkerState

_MAX_FAILED_TRANSFERS = 2
"""After this many, the request is no longer split."""


_BYTES_PER_TOKEN = 40
"""A Python int and its place in a list."""


class RequestState(Enum):
    """A request goes from QUEUED to DECODING, through TRANSFERRING only if it is split.

    It returns to QUEUED if an attempt fails, or after a pause.
    """

    INACTIVE = auto()
    """Not submitted yet, or over."""
    QUEUED = auto()
    PREFILLING = auto()
    TRANSFERRING = auto()
    """The prefill is done, and the decode worker is fetching the rest of the KV."""
    DECODING = auto()
    PAUSED = auto()
    """Its caller is not reading. It holds nothing on any worker, and is queued again later."""


class Route(NamedTuple):
    """Where a request's latest attempt ran, by the names that callers and the log see."""

    prefill_worker: str
    decode_worker: str
    kv_bytes: int
    recoveries: int
    reason: str


@cache
def plain_token(token_id: int) -> SampledToken:
    """A token without logprobs. All requests share these, since a long reply has many."""
    return SampledToken(token_id)


def ignore_change() -> None:
    """The `on_change` of a request that nothing follows. Unlike a lambda, it can be pickled."""


@dataclass(eq=False, slots=True)
class Request:
    """One prompt and its reply. An API call with several prompts or choices has several."""

    prompt_ids: list[int]
    sampling: SamplingParams
    on_change: Callable[[], None] = ignore_change
    """Called when there is a new token, an error, or a finish reason."""
    tenant: bytes = b""
    cache_scope: bytes = b""
    short_hashes: Sequence[int] = ()
    """The short hashes of the prompt's full blocks, to look it up in workers' prefix caches."""
    tiles: Sequence[Tile] = ()
    image_files: Sequence[bytes] = ()
    resumed_ids: Sequence[int] = ()
    """The output that the caller already has, if it is resuming a broken stream."""

    is_open_ended: bool = False
    """The caller gave no `max_tokens`. It is placed by its length so far, and not by its limit."""
    is_pre_copy: bool = False
    """The router's own request, which copies KV ahead of a migration. It is never retried."""
    num_choices: int = 1
    """How many requests share this prompt and its images."""
    first_choice: "Request | None" = None
    """For the later choices of a prompt: the first one, whose KV they share."""
    priority: int = 0
    """As in vLLM, lower goes first. It only orders the requests of one tenant."""

    # The dispatcher sets the rest.
    tokens: list[SampledToken] = field(init=False)
    """The reply so far."""
    state: RequestState = RequestState.INACTIVE
    state_since_s: float = 0.0
    time_in_state_s: dict[RequestState, float] = field(init=False, default_factory=dict)
    finish_reason: FinishReason | None = None
    error: PhasesplitError | None = None
    attempt: "Attempt | None" = None
    """The latest attempt, which may be over."""
    is_resubmitted: bool = False
    """It was resumed, or an attempt has failed. It then goes before its tenant's new ones."""
    virtual_finish_time: float = 0.0
    """Its place among its tenant's requests of the same priority, as in weighted fair queueing."""
    uncached_tokens: int = 0
    """Prompt tokens that were cached on no worker at arrival."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache, as reported to the caller."""
    first_cached_tokens: int = 0
    """The cache hit that was predicted for the first attempt."""
    recoveries: int = 0
    crashes: int = 0
    """Workers that were lost while computing it, since it last made progress."""
    failed_transfers: int = 0
    unservable_since_s: float | None = None
    """Since when no worker has been large enough for it."""
    fast_path_from_position: int = 0
    """From here on, a token of the current attempt changes nothing but the reply's length."""

    # Only with front ends.
    relay_buffer: list[int] | None = None
    """In their scheduler: the fast path adds tokens here after `relay_id`, without `on_change`."""
    relay_id: int = 0
    reported_route: Route | None = None
    """In a front end, which has no attempts: the route that the scheduler last reported."""

    def __post_init__(self) -> None:
        self.tokens = list(map(plain_token, ids := self.resumed_ids))
        if ids:
            self.finish_reason = self.sampling.finish_reason(ids[-1], len(ids) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """The sandbox returns new requests. Their `tokens` are rebuilt, which is far quicker."""
        return Request, tuple(getattr(self, each.name) for each in fields(self) if each.init)

    @property
    def demand(self) -> Demand:
        prompt_tokens, sampling = len(self.prompt_ids), self.sampling
        total_tokens = required_tokens = prompt_tokens + sampling.max_tokens
        if self.is_open_ended:
            required_tokens = max(self.length + 1, prompt_tokens + sampling.min_tokens)
        may_split = self.failed_transfers < _MAX_FAILED_TRANSFERS
        return Demand(
            self.length,
            total_tokens,
            required_tokens,
            may_split,
            self.short_hashes,
            self.uncached_tokens,
            self.tenant,
            self.tiles[-1].span.stop if self.tiles else 0,
        )

    @property
    def route(self) -> Route | None:
        if (attempt := self.attempt) is None:
            return self.reported_route
        workers, reason = (attempt.prefill.name, attempt.decode.name), attempt.placement.reason
        return Route(*workers, attempt.kv_bytes, self.recoveries, reason.value)

    @property
    def is_running(self) -> bool:
        return self.state not in (RequestState.INACTIVE, RequestState.QUEUED, RequestState.PAUSED)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.tokens)

    @property
    def size_bytes(self) -> int:
        """Its share of the memory that the prompt takes in the router."""
        tokens = len(self.prompt_ids) + len(self.resumed_ids)
        return (tokens * _BYTES_PER_TOKEN + sum(map(len, self.image_files))) // self.num_choices

    def enter(self, state: RequestState, now_s: float) -> None:
        if self.state is not RequestState.INACTIVE:
            # Callers are told of four stages, and a pause counts as queueing.
            left = RequestState.QUEUED if self.state is RequestState.PAUSED else self.state
            earlier_s = self.time_in_state_s.get(left, 0.0)
            self.time_in_state_s[left] = earlier_s + now_s - self.state_since_s
        self.state, self.state_since_s = state, now_s


@dataclass(eq=False)
class Attempt:
    """One run of a request on a prefill worker and a decode worker, which may be the same."""

    id: int
    placement: Placement
    generated_ids: list[int]
    """The output of earlier attempts."""
    assigned_workers: list[WorkerState] = field(default_factory=list)
    """The workers that have been sent a job and have not ended it."""
    is_backfill: bool = False
    """It was placed while another tenant's request, ahead of it in the queue, did not fit."""
    donor_id: int | None = None
    """The attempt whose blocks its prefill job inherits, in a migration."""
    kv_bytes: int = 0
    has_kv: bool = False
    """The decode worker has received all the KV."""
    fetched_tokens: int = 0
    """The tokens that the decode worker is expected to fetch."""

    def __post_init__(self) -> None:
        self.prefill, self.decode = self.placement.prefill, self.placement.decode

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode

    def needs(self, worker: WorkerState) -> bool:
        """Whether losing this worker would fail the attempt."""
        return worker is self.decode or (worker is self.prefill and not self.has_kv)
