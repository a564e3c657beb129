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
    may_split: bool = True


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

    prefillers = sorted(
        with_room(ledger.prefill_pool, demand.known_tokens),
        key=lambda worker: (sum(worker.pending_prompt_tokens.values()), kv_in_use(worker)),
    )
    if prefillers and demand.total_tokens == demand.known_tokens + 1:
        return Placement(prefillers[0], prefillers[0])  # The first token is the last.
    decoders = sorted(with_room(ledger.decode_pool, demand.total_tokens), key=kv_in_use)
    if not prefillers or not decoders:
        return None
    pairs = ((p, d) for p in prefillers for d in decoders if p not in d.cut_off_until_s)
    if not (demand.may_split and (pair := next(pairs, None))):
        return Placement(decoders[0], decoders[0])  # With no way to move KV, one does both.
    prefill, decode = pair
    # Moving KV from one mixed worker to another would keep no phase apart from the other.
    if decode.role == Role.MIXED and prefill in decoders:
        decode = prefill
    return Placement(prefill, decode)


class PolicyName(StrEnum):
    STATIC = "static"


POLICIES: dict[PolicyName, Policy] = {PolicyName.STATIC: place_static}
