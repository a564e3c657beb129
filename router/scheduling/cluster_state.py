"""What the router knows of each connected worker: its load, its speed and its cache."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import Accepted, Ended, Load, Report
from phasesplit.core.step_cost import Pace, StepRules

_LATEST_SHARE = 0.1
"""The weight of a new measurement in a running mean."""
_MAX_EXTRAPOLATION = 4
"""Small transfers measure a link's latency, and say little of far larger ones."""
_MAX_PARTING_TAGS = 65_536


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


class Objective(NamedTuple):
    """0 is for the router to choose."""

    ttft_s: float = 0.0
    token_gap_s: float = 0.0


@dataclass(eq=False)
class WorkerLoad:
    """A worker's last report, plus what the router has sent its way since."""

    name: str
    role: Role
    address: str
    total_blocks: int
    max_sequences: int
    warm_up_pace: Pace = field(default_factory=Pace)
    rules: StepRules = field(default_factory=StepRules)
    borrowable_cores_ratio: float = 0.0
    """The CPU cores that it may borrow from idle workers, as a multiple of its own."""
    draining: bool = False
    reported: Load = field(default_factory=Load)
    promises: dict[int, Load] = field(default_factory=dict)
    """By attempt, until the worker accepts or refuses it."""
    borrowed_for: set[int] = field(default_factory=set)
    """The attempts whose other phase it is doing, because that phase was behind."""
    cut_off_until_s: dict["WorkerLoad", float] = field(default_factory=dict)
    """The workers from which it has lately failed to fetch KV."""
    tags: set[int] = field(default_factory=set)
    """Of the blocks in its cache, and those of prompts that it is computing."""
    cached_blocks: int = 0
    cache_turnover: float = 0.0
    """How many times its pool's size it has been given to keep, of late."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    _fetch_wait_s: float = 0.0
    _fetched_tokens: float = 1.0

    def __post_init__(self) -> None:
        self.pace = self.warm_up_pace
        self.capacity_tokens = self.total_blocks * BLOCK_TOKENS
        self.refresh()

    def refresh(self) -> None:
        """A decision reads these for every worker, so they are worked out when one changes."""
        load = self.reported
        if self.promises:
            load = Load._make(map(sum, zip(load, *self.promises.values(), strict=True)))
        pace, rules = self.pace, self.rules
        self.load = load
        self.all_streams_s = pace.decode_s(load.streams, load.stream_tokens) - pace.step_s
        """What its streams would add to a step, with those that have not begun."""
        running_share = load.running_streams / max(1, load.streams)
        self.decode_s = pace.step_s + self.all_streams_s * running_share
        """A step of its running streams alone."""
        limit_s = rules.token_gap_s if load.streams else rules.prompt_step_s
        self.prompt_stretch = 1 + self.decode_s / pace.prompt_room_s(limit_s, self.decode_s)
        """The seconds in which it gets through one second of prompts."""
        self.backlog_s = load.prompt_s * self.prompt_stretch

    def transfer_s(self, tokens: int) -> float:
        """The part of a transfer to it that prefill does not hide."""
        return self._fetch_wait_s * min(tokens / self._fetched_tokens, _MAX_EXTRAPOLATION)

    def has_room(self, blocks: int, generates: bool) -> bool:
        load = self.load
        # A spare block for each stream, so that a newcomer is not preempted a moment later.
        free_blocks = self.total_blocks - load.blocks - (load.streams if generates else 0)
        return load.sequences < self.max_sequences and blocks <= free_blocks

    def cached_blocks_of(self, tags: Sequence[int]) -> int:
        """Chains are evicted from their ends, so bisection finds the first missing block."""
        return bisect.bisect(tags, False, key=lambda tag: tag not in self.tags)

    def promise(self, attempt_id: int, load: Load) -> None:
        self.promises[attempt_id] = load
        self.refresh()

    def withdraw(self, attempt_id: int) -> None:
        self.promises.pop(attempt_id, None)
        self.refresh()

    def record(self, report: Report) -> None:
        self.reported, self.pace = report.load, report.pace
        self.cached_blocks = report.cached_blocks
        self.tags.difference_update(report.lost_tags)
        self.tags.update(report.gained_tags)
        for event in report.events:
            if isinstance(event, Accepted | Ended):
                self.promises.pop(event.attempt_id, None)
        self.refresh()

    def record_fetch(self, tokens: int, waited_s: float) -> None:
        self._fetch_wait_s += (waited_s - self._fetch_wait_s) * _LATEST_SHARE
        self._fetched_tokens += (max(1, tokens) - self._fetched_tokens) * _LATEST_SHARE


class Ledger:
    def __init__(self, borrows: bool) -> None:
        self.workers: dict[str, WorkerLoad] = {}
        self.borrows = borrows
        """Whether a worker may be given the phase that is not its own."""
        self.objective = Objective()
        self.reply_tokens = 128.0
        """The mean length of recent replies."""
        self.partings: OrderedDict[int, int] = OrderedDict()
        """For how many recent prompts each block was the last that was cached."""

    @property
    def serving(self) -> list[WorkerLoad]:
        return [worker for worker in self.workers.values() if not worker.draining]

    @property
    def prefill_pool(self) -> list[WorkerLoad]:
        return self._pool(without=Role.DECODE)

    @property
    def decode_pool(self) -> list[WorkerLoad]:
        return self._pool(without=Role.PREFILL)

    @property
    def capacity_tokens(self) -> int:
        """The longest request that can be served, or 0 if none can.

        Without borrowing it must fit both pools, as a resubmission prefills the reply too.
        """
        pools = [self.serving] if self.borrows else [self.prefill_pool, self.decode_pool]
        return min(max([worker.capacity_tokens for worker in pool], default=0) for pool in pools)

    def cached_tokens(self, tags: Sequence[int]) -> dict[WorkerLoad, int]:
        """How much of a prompt each worker has, for those that have any."""
        found: dict[WorkerLoad, int] = {}
        blocks, last_tag, next_tag = 0, None, None
        for worker in self.workers.values() if tags else ():
            # Most have just what the one before had, such as a system prompt.
            if last_tag not in worker.tags or next_tag in worker.tags:
                if tags[0] not in worker.tags:
                    continue
                blocks = worker.cached_blocks_of(tags)
                last_tag, next_tag = tags[blocks - 1], tags[blocks] if blocks < len(tags) else None
            found[worker] = blocks * BLOCK_TOKENS
        return found

    def most_cached_tokens(self, tags: Sequence[int]) -> int:
        blocks = 0
        for worker in self.workers.values():
            if blocks < len(tags) and tags[blocks] in worker.tags:
                blocks = max(blocks, worker.cached_blocks_of(tags))
        return blocks * BLOCK_TOKENS

    def record_parting(self, tag: int) -> None:
        self.partings[tag] = self.partings.pop(tag, 0) + 1
        if len(self.partings) > _MAX_PARTING_TAGS:
            self.partings.popitem(last=False)

    def record_reply(self, tokens: int) -> None:
        self.reply_tokens += (tokens - self.reply_tokens) * _LATEST_SHARE

    def _pool(self, without: Role) -> list[WorkerLoad]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.role is not without and not worker.draining]
