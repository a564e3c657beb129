"""Chooses the workers for a request. A policy is a pure function of the ledger."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.blocks import blocks_for
from router.ledger import Ledger, Role, WorkerLoad


class Demand(NamedTuple):
    known_tokens: int
    """The tokens to prefill."""
    total_tokens: int
    """The length that the request may reach."""


class Placement(NamedTuple):
    prefill: WorkerLoad
    decode: WorkerLoad


Policy = Callable[[Ledger, Demand], Placement | None]


def place_static(ledger: Ledger, demand: Demand) -> Placement | None:
    """Prefill where the fewest prompt tokens wait, and decode where the least KV is in use."""
    blocks = blocks_for(demand.known_tokens)

    def with_room(pool: list[WorkerLoad], tokens: int) -> list[WorkerLoad]:
        return [each for each in pool if tokens <= each.capacity_tokens and each.has_room(blocks)]

    def kv_in_use(worker: WorkerLoad) -> float:
        return worker.claimed_blocks / worker.total_blocks

    prefill = min(
        with_room(ledger.prefill_pool, demand.known_tokens),
        key=lambda worker: (sum(worker.pending_prompt_tokens.values()), kv_in_use(worker)),
        default=None,
    )
    if prefill and demand.total_tokens == demand.known_tokens + 1:
        return Placement(prefill, prefill)  # The first token is the last.
    decoders = with_room(ledger.decode_pool, demand.total_tokens)
    if not prefill or not decoders:
        return None
    decode = min(decoders, key=kv_in_use)
    # Moving KV from one mixed worker to another would keep no phase apart from the other.
    if decode.role == Role.MIXED and prefill in decoders:
        decode = prefill
    return Placement(prefill, decode)


class PolicyName(StrEnum):
    STATIC = "static"


POLICIES: dict[PolicyName, Policy] = {PolicyName.STATIC: place_static}
