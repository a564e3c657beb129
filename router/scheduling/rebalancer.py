"""Enters a placement in the ledger, and keeps the workers' rules and roles up to date."""

import logging
import math
from collections.abc import Callable

from phasesplit.core.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.events import Command, Load
from router.scheduling.cluster_state import Ledger, Objective, Role, WorkerLoad
from router.scheduling.placement import Demand, Placement
from router.scheduling.policies import Policy, completed
from router.scheduling.policies.roles import WINDOW_S, Trends

_TURNOVER_MEMORY = 1.0
"""In turnovers of the whole cluster's cache. Without it, a new worker would lag for ever."""

_log = logging.getLogger(__name__)


class Bookkeeper:
    def __init__(
        self,
        policy: Policy,
        asked: Objective,
        send: Callable[[str, Command], None],
        now_s: float,
    ) -> None:
        self.ledger = Ledger(policy.borrows)
        self.role_changes = 0
        self._policy = policy
        self._asked = asked
        self._send = send
        self._trends = Trends(now_s)
        self._kept_blocks = 0

    def add_worker(self, newcomer: WorkerLoad) -> None:
        ledger = self.ledger
        ledger.workers[newcomer.name] = newcomer
        paces = [worker.warm_up_pace for worker in ledger.workers.values()]
        ledger.objective = completed(self._asked, paces)
        rules = self._policy.step_rules(ledger.objective)
        for worker in ledger.workers.values():
            if worker is newcomer or worker.rules != rules:
                worker.rules = rules
                worker.refresh()
                self._send(worker.name, rules)

    def book(self, attempt_id: int, demand: Demand, placement: Placement) -> tuple[int, int]:
        """Promise both workers at once, so two requests never each hold what the other needs.

        Return the tokens that each should find in its cache.
        """
        prefill, decode, tokens = placement.prefill, placement.decode, demand.known_tokens
        cached = {w: w.cached_blocks_of(demand.tags) * BLOCK_TOKENS for w in (prefill, decode)}
        start = min(cached[prefill], tokens - 1)
        prompt = Load(
            blocks_for(tokens), 1, 1, tokens - start, prefill.pace.prompt_s(start, tokens)
        )
        if prefill is decode:
            prefill.promise(attempt_id, prompt._replace(streams=1, stream_tokens=tokens))
        else:
            prefill.promise(attempt_id, prompt)
            decode.promise(attempt_id, Load(prompt.blocks, 1, streams=1, stream_tokens=tokens))
        for worker in {prefill, decode} - {placement.spare_copy_on}:
            kept_blocks = blocks_for(tokens - cached[worker])
            worker.cache_turnover += kept_blocks / worker.total_blocks
            self._kept_blocks += kept_blocks
        for worker in placement.borrowed:
            worker.borrowed_for.add(attempt_id)
        if most_tokens := max(cached.values()):
            self.ledger.record_parting(demand.tags[most_tokens // BLOCK_TOKENS - 1])
        # At once, so that the same prompt follows it there and is computed only once.
        prefill.tags.update(demand.tags)
        self._trends.new_prompt_s += prompt.prompt_s
        return cached[prefill], cached[decode]

    def tick(self, now_s: float) -> None:
        workers = self.ledger.workers.values()
        turnovers = self._kept_blocks / max(1, sum(worker.total_blocks for worker in workers))
        self._kept_blocks = 0
        for worker in workers:
            worker.cache_turnover *= math.exp(-turnovers / _TURNOVER_MEMORY)
            cuts = worker.cut_off_until_s.items()
            worker.cut_off_until_s = {peer: until_s for peer, until_s in cuts if until_s > now_s}
        trends = self._trends
        trends.update(self.ledger, now_s)
        # A larger cluster has more to move, and each move changes less.
        is_steady = trends.steady_s >= WINDOW_S / max(1, len(workers) / 2)
        if is_steady and (mover := self._policy.worker_to_move(self.ledger, trends)):
            self._move(mover)

    def _move(self, worker: WorkerLoad) -> None:
        worker.role = Role.DECODE if worker.role is Role.PREFILL else Role.PREFILL
        worker.borrowed_for.clear()
        self._trends.borrowed_share[worker] = self._trends.steady_s = 0
        self.role_changes += 1
        _log.info("%s now has the role %s", worker.name, worker.role)
