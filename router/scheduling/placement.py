"""A policy's input, a `Demand`, and its output, a `Placement`."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from router.scheduling.cluster_state import ClusterState
from router.scheduling.worker_state import Role, WorkerState


class Demand(NamedTuple):
    """What a policy knows about a request."""

    num_prefill_tokens: int
    """The prompt, plus any output of earlier attempts."""
    total_tokens: int
    """The length that the request may reach."""
    required_tokens: int
    """The length that its decode worker's KV pool must be able to hold."""
    may_split: bool = True
    """False once its KV transfers have failed repeatedly."""
    short_hashes: Sequence[int] = ()
    """The short hashes of the prompt's full blocks. Empty without the prefix cache."""
    uncached_tokens: int = 0
    """The prompt tokens that were cached on no worker at arrival."""
    tenant: bytes = b""
    images_end: int = 0
    """The position at which its last image ends."""

    @property
    def wants_one_token(self) -> bool:
        return self.total_tokens == self.num_prefill_tokens + 1

    def is_at_least(self, other: "Demand") -> bool:
        """Whether it needs all the room that `other` does."""
        is_longer = self.num_prefill_tokens >= other.num_prefill_tokens
        is_longer &= self.uncached_tokens >= other.uncached_tokens
        is_longer &= self.images_end >= other.images_end
        needs_decode = other.wants_one_token or not self.wants_one_token
        return is_longer and needs_decode and self.required_tokens >= other.required_tokens

    def fits(self, worker: WorkerState, generates: bool) -> bool:
        return bool(self.fitting((worker,), generates))

    def fitting(self, workers: Iterable[WorkerState], generates: bool) -> list[WorkerState]:
        """The workers with room for its prefill or, with `generates`, for its reply too."""
        tokens = self.required_tokens if generates else self.num_prefill_tokens
        return [
            worker
            for worker in workers
            if tokens <= worker.capacity_tokens
            # The first test is the quicker one, and usually decides.
            if worker.has_room(worker.rules.blocks_needed(self.num_prefill_tokens), generates)
            or worker.has_room(self.new_blocks_on(worker), generates)
        ]

    def new_blocks_on(self, worker: WorkerState) -> int:
        """The free blocks that it takes on a worker. Those of running sequences are shared."""
        shared_blocks = worker.shared_blocks_of(self.short_hashes, self.num_prefill_tokens)
        return worker.rules.blocks_needed(self.num_prefill_tokens) - shared_blocks

    def tokens_to_compute_on(self, worker: WorkerState) -> int:
        cached_tokens = worker.reusable_blocks_of(self.short_hashes) * BLOCK_TOKENS
        return max(1, self.num_prefill_tokens - cached_tokens)

    def has_uncached_images(self, uncached_tokens: int) -> bool:
        return self.images_end > self.num_prefill_tokens - uncached_tokens

    def has_room_in(self, cluster: ClusterState) -> bool:
        """Whether there are free blocks and slots for both of its phases."""
        generates = not self.wants_one_token
        if cluster.allows_borrowing:
            return bool(self.fitting(cluster.serving, generates))
        can_decode = not generates or self.fitting(cluster.decode_pool, generates=True)
        return bool(can_decode and self.fitting(cluster.prefill_pool, generates=False))

    def can_transfer(self, prefill: WorkerState, decode: WorkerState) -> bool:
        return self.may_split and prefill not in decode.failed_fetch_until_s


class Reason(StrEnum):
    """Why a request ran where it did. Callers see these, and docs/scheduling.md explains them."""

    SPLIT = "split"
    HISTORY = "history"
    PREFILL_BEHIND = "prefill_behind"
    DECODE_BEHIND = "decode_behind"
    MIXED = "mixed"
    ONE_TOKEN = "one_token"
    NO_KV_TRANSFER = "no_link"
    POOL_EMPTY = "pool_empty"
    MIGRATED = "migrated"


class Placement(NamedTuple):
    prefill: WorkerState
    decode: WorkerState
    reason: Reason
    redundant_copy_on: WorkerState | None = None
    """The worker that may evict the prompt's KV early, because the other caches it."""

    @property
    def borrowed(self) -> list[WorkerState]:
        """The workers that run the other pool's phase because that pool is overloaded or empty."""
        if self.reason in (
            Reason.HISTORY,
            Reason.ONE_TOKEN,
            Reason.NO_KV_TRANSFER,
            Reason.MIGRATED,
        ):
            return []
        phases = ((self.prefill, Role.DECODE), (self.decode, Role.PREFILL))
        return [worker for worker, other_role in phases if worker.role is other_role]


def reason_for(cluster: ClusterState, prefill: WorkerState, decode: WorkerState) -> Reason:
    if prefill.role is Role.DECODE:
        return Reason.PREFILL_BEHIND if cluster.prefill_pool else Reason.POOL_EMPTY
    if decode.role is Role.PREFILL:
        return Reason.DECODE_BEHIND if cluster.decode_pool else Reason.POOL_EMPTY
    return Reason.MIXED if prefill is decode else Reason.SPLIT
