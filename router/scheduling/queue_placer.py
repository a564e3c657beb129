"""Decides which queued request starts next, and preempts others for it if its tenant is owed room.

The policy picks the request's workers, and the dispatcher runs its attempt.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from router.scheduling import choices
from router.scheduling.backlog import is_ready_for
from router.scheduling.placement import Demand
from router.scheduling.policies import Policy
from router.scheduling.preemption import choose_victims
from router.scheduling.request import Request
from router.scheduling.worker_state import Role, WorkerState

if TYPE_CHECKING:
    from router.scheduling.dispatcher import Dispatcher


class QueuePlacer:
    def __init__(self, dispatcher: "Dispatcher", policy: Policy) -> None:
        self.is_suspended = False
        """While this is set, nothing is placed or preempted."""
        self._dispatcher = dispatcher
        self._cluster, self._queue = dispatcher.cluster, dispatcher.queue
        self._shares = dispatcher.running_shares
        self._policy = policy
        self._preempting_for: bytes | None = None
        """The tenant that gets the room which the latest preemptions free."""
        self._waiting_for_backlog: list[Demand] = []
        """Each tenant's next request, if no prefill worker was ready for any of them."""

    def queue_changed(self) -> None:
        """Another request may now be next, so what held up the last one no longer counts."""
        self._waiting_for_backlog = []

    def dispatch_after_report(
        self, worker: WorkerState, has_changed: bool, had_backlog: bool
    ) -> None:
        """Dispatch only if the worker's report may have let a request in."""
        # A prefill step shrinks the backlog, and makes new blocks that others can share.
        if waiting := self._waiting_for_backlog:
            may_prefill = had_backlog or worker.role is not Role.DECODE
            if may_prefill and any(is_ready_for(self._cluster, worker, d) for d in waiting):
                self.dispatch()
        elif has_changed or had_backlog:
            self.dispatch()

    def dispatch(self) -> None:
        """Place queued requests in order, until none fits."""
        self._waiting_for_backlog = []
        if self.is_suspended or not self._queue:
            return
        capacity_tokens = self._cluster.capacity_tokens

        def is_eligible(request: Request) -> bool:
            if choices.waits_for_first_choice(request):
                return False
            # Skip a request that no worker could hold even when empty. It waits for a larger one.
            is_too_long = request.demand.required_tokens > capacity_tokens
            return not (is_too_long or self._dispatcher.suspects.must_wait(request))

        blocked: list[Demand] = []
        while self._place_next(is_eligible, blocked):
            pass
        if not any(worker.preempting for worker in self._cluster.workers.values()):
            self._preempting_for = None

    def _place_next(self, is_eligible: Callable[[Request], bool], blocked: list[Demand]) -> bool:
        """Place one request. One that does not fit holds up its own tenant, but not the others."""
        tenants = sorted(self._queue.tenants(), key=lambda each: each != self._preempting_for)
        is_backfill, refused = False, []
        held_back: set[bytes] = set()
        for tenant in tenants:
            if not (request := next(filter(is_eligible, self._queue.of_tenant(tenant)), None)):
                continue
            refused.append(demand := request.demand)
            if tenant in held_back:
                continue
            if placement := choices.first_choice_placement(self._cluster, request, demand):
                if not is_ready_for(self._cluster, placement.prefill, demand):
                    continue
            # With many tenants waiting, do not ask the policy again about what cannot fit.
            elif any(demand.is_at_least(each) for each in blocked):
                continue
            if placement := placement or self._policy.place(self._cluster, demand):
                self._queue.remove(request)
                self._dispatcher.begin(request, placement).is_backfill = is_backfill
                return True
            blocked.append(demand)
            # With room, it only waits for a worker's backlog, which preemption does not cut.
            if not demand.has_room_in(self._cluster):
                if self._preempt_for(request, filter(is_eligible, self._queue.of_tenant(tenant))):
                    return False
                is_backfill = True
            elif len(tenants) > 1:
                # The tenants whose prompts it waits for must not keep adding shorter ones.
                workers = self._cluster.workers.values()
                held_back = {each.tenant for w in workers for each in w.prefills.values()}
        if not any(map(self._has_ready_prefill_worker, refused)):
            self._waiting_for_backlog = refused
        return False

    def _has_ready_prefill_worker(self, demand: Demand) -> bool:
        workers = self._cluster.prefill_pool or self._cluster.serving
        return any(is_ready_for(self._cluster, worker, demand) for worker in workers)

    def _preempt_for(self, first: Request, waiting: Iterable[Request]) -> bool:
        """Return whether room is being freed. It is used once the workers have reported that."""
        if any(worker.preempting for worker in self._cluster.workers.values()):
            return True
        # Room that is freed before a worker is ready for the prompt would go back to its victims.
        if not self._has_ready_prefill_worker(first.demand):
            return False
        is_retry = first.tenant == self._preempting_for
        victims = choose_victims(self._cluster, self._shares, first, waiting, is_retry)
        for victim in victims:
            assert victim.attempt
            for worker in victim.attempt.assigned_workers:
                worker.preempting.add(victim.attempt.id)
            self._dispatcher.recover(victim)
        self._preempting_for = first.tenant if victims else None
        return bool(victims)
