"""What the router knows of each connected worker's load."""

from dataclasses import dataclass, field
from enum import StrEnum

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import Accepted, Ended, Report


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


@dataclass(eq=False)
class WorkerLoad:
    """A worker's last report, plus what the router has sent its way since."""

    name: str
    role: Role
    address: str
    total_blocks: int
    max_sequences: int
    draining: bool = False
    used_blocks: int = 0
    running: int = 0
    promised_blocks: dict[int, int] = field(default_factory=dict)
    """By attempt, until the worker accepts or refuses it."""
    pending_prompt_tokens: dict[int, int] = field(default_factory=dict)
    """By attempt, until its first token."""
    cut_off_until_s: dict["WorkerLoad", float] = field(default_factory=dict)
    """The workers from which it has lately failed to fetch KV."""

    @property
    def claimed_blocks(self) -> int:
        return self.used_blocks + sum(self.promised_blocks.values())

    @property
    def capacity_tokens(self) -> int:
        return self.total_blocks * BLOCK_TOKENS

    def has_room(self, blocks: int) -> bool:
        sequences = self.running + len(self.promised_blocks)
        # A spare block for each stream, so that a newcomer is not preempted a moment later.
        spare_blocks = 0 if self.role == Role.PREFILL else sequences
        free_blocks = self.total_blocks - self.claimed_blocks - spare_blocks
        return sequences < self.max_sequences and blocks <= free_blocks

    def record(self, report: Report) -> None:
        self.used_blocks, self.running = report.used_blocks, report.running
        for event in report.events:
            if isinstance(event, Accepted | Ended):
                self.promised_blocks.pop(event.attempt_id, None)
            if not isinstance(event, Accepted):
                self.pending_prompt_tokens.pop(event.attempt_id, None)


class Ledger:
    def __init__(self) -> None:
        self.workers: dict[str, WorkerLoad] = {}

    @property
    def prefill_pool(self) -> list[WorkerLoad]:
        return self._pool(without=Role.DECODE)

    @property
    def decode_pool(self) -> list[WorkerLoad]:
        return self._pool(without=Role.PREFILL)

    @property
    def capacity_tokens(self) -> int:
        """The longest request that can be served, or 0 if a pool is empty.

        It must fit both pools, because a resubmission prefills the generated tokens too.
        """
        return min(
            max((worker.capacity_tokens for worker in pool), default=0)
            for pool in (self.prefill_pool, self.decode_pool)
        )

    def _pool(self, without: Role) -> list[WorkerLoad]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.role != without and not worker.draining]
