"""Takes each request from the queue to its last token, through as many attempts as it needs.

A split attempt goes like this:

1. `QueuePlacer` takes it from the queue with two workers, and the prefill worker is sent a job.
2. When it accepts, the decode worker is sent a job, and starts fetching the KV.
3. When the decode worker has the KV, the prefill worker's job is released.
4. The decode worker reports tokens until the last.

After a preemption, a failed transfer or a lost worker, the request is queued again with its tokens.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable

from phasesplit.core import events
from phasesplit.core.errors import InvalidRequest, PhasesplitError, Unavailable
from phasesplit.core.events import Cancel, Command, EndReason, Images, Job, Release, Token
from phasesplit.core.kv.blocks import BLOCK_TOKENS
from router.scheduling import choices
from router.scheduling.cluster_state import ClusterState
from router.scheduling.crashes import CRASH_RESET_TOKENS, MAX_CRASHES, CrashSuspects
from router.scheduling.deadlines import check_deadline
from router.scheduling.fair_queue import MAX_QUEUED, FairQueue
from router.scheduling.fair_share import RunningShares
from router.scheduling.migration import Migrator
from router.scheduling.placement import Placement
from router.scheduling.policies import Policy
from router.scheduling.queue_placer import QueuePlacer
from router.scheduling.rebalancer import Rebalancer
from router.scheduling.recent_routes import RecentRoutes
from router.scheduling.request import Attempt, Request, RequestState, plain_token
from router.scheduling.reservations import reserve
from router.scheduling.slo_updater import SloUpdater
from router.scheduling.worker_state import Role, WorkerState

UNSERVABLE_TIMEOUT_S = 900.0
OUTGROWN_TIMEOUT_S = 30.0
"""How long an open-ended reply that no worker can hold waits for a larger one, before it ends."""
UNREACHABLE_FOR_S = 30.0
"""How long a pair of workers is not used together after a failed KV transfer."""

EndCommand = type[Cancel | Release]

_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        cluster: ClusterState,
        policy: Policy,
        send: Callable[[str, Command], None],
        clock_s: Callable[[], float],
        first_attempt_id: int = 0,
        max_queued: int = MAX_QUEUED,
    ) -> None:
        """`send` takes a worker's name. It and `clock_s` are the only contact with the outside."""
        self.cluster = cluster
        self.rebalancer = Rebalancer(cluster, policy, clock_s())
        self.migrator = Migrator(self, policy, clock_s)
        self.running_shares = RunningShares(cluster, clock_s())
        self.recent_routes = RecentRoutes(clock_s())
        self.suspects = CrashSuspects()
        self.queue = FairQueue(cluster, max_queued, self.running_shares.queue_order)
        self.active: dict[int, Request] = {}
        """The running requests, by the id of their current attempt."""
        self.peak_capacity_tokens = 0
        """The highest `capacity_tokens` so far, so that a worker's restart refuses no request."""
        self.kv_bytes = self.recoveries = self.attempts = 0
        """Totals since the start."""
        self.on_packed_tokens: Callable[[], None] = lambda: None
        """Called after each report's packed tokens, which may have added to relay buffers."""
        self._send = send
        self._clock_s = clock_s
        self._attempt_ids = itertools.count(first_attempt_id)
        self._placer = QueuePlacer(self, policy)
        self._slo_updater = SloUpdater(cluster, policy, send)

    def check_deadline(self, request: Request, left_s: float, has_stop_strings: bool) -> None:
        self._count_uncached(request)
        self.queue.assign_virtual_finish_time(request)
        others = itertools.chain(self.queue, self.active.values())
        check_deadline(self.cluster, request, others, left_s, has_stop_strings)

    def submit(self, request: Request) -> None:
        """Queue a request. The caller has checked the queue's room and the deadline."""
        if request.finish_reason:
            return  # It was resumed after its last token.
        request.enter(RequestState.QUEUED, self._clock_s())
        self._count_uncached(request)
        if request.tokens:
            self.queue.add_first(request)
        else:
            self.queue.add(request)
        self._placer.dispatch()

    def finish(self, request: Request) -> None:
        """End a request whose reply is complete, as at a stop string. Harmless if it is over."""
        self._end(request, Release)
        self._placer.dispatch()

    def cancel(self, request: Request) -> None:
        """Abort a request whose caller has left. Harmless if it is over."""
        self._end(request, Cancel)
        self._placer.dispatch()

    def pause(self, request: Request) -> None:
        """Take a running request off its workers. Its KV stays in their prefix caches."""
        if request.is_running:
            self._deactivate(request, Cancel)
            request.enter(RequestState.PAUSED, self._clock_s())
            self._placer.dispatch()

    def resume(self, request: Request) -> None:
        """Queue a paused request again. Harmless if it is not paused."""
        if request.state is RequestState.PAUSED:
            self._requeue(request)
            self._placer.dispatch()

    def fail_attempt(self, attempt_id: int, error: PhasesplitError) -> None:
        """End an attempt's request with an error. Harmless if the attempt is over."""
        if request := self.active.get(attempt_id):
            self._fail(request, error)
            self._placer.dispatch()

    def worker_joined(self, new: WorkerState) -> None:
        cluster = self.cluster
        cluster.workers[new.name] = new
        self.running_shares.update_capacity()
        self._slo_updater.worker_joined(new)
        self.peak_capacity_tokens = max(self.peak_capacity_tokens, cluster.capacity_tokens)
        self._placer.dispatch()

    def worker_left(self, name: str) -> None:
        """Resubmit every request that still needed this worker."""
        worker = self.cluster.workers.pop(name)
        self.running_shares.update_capacity()
        for request in self.active.values():
            if request.attempt and worker in request.attempt.assigned_workers:
                request.attempt.assigned_workers.remove(worker)
        # Youngest first, so that the oldest ends up at the head of the queue.
        for request in reversed(self.requests_needing(worker)):
            assert request.attempt
            is_prefilling = request.state is RequestState.PREFILLING
            request.crashes += worker is (
                request.attempt.prefill if is_prefilling else request.attempt.decode
            )
            self.recover(request)
        self._placer.dispatch()

    def set_draining(self, worker: WorkerState, draining: bool) -> None:
        worker.draining = draining
        self._placer.dispatch()

    def requests_needing(self, worker: WorkerState) -> list[Request]:
        return [
            each for each in self.active.values() if each.attempt and each.attempt.needs(worker)
        ]

    def resubmit(self, requests: list[Request]) -> None:
        """Give up on the attempts of running requests, and queue them in this order."""
        for request in reversed(requests):
            self.recover(request)
        if requests:
            self._placer.dispatch()

    def move(self, request: Request, placement: Placement) -> Attempt:
        """Replace a request's attempt with one that takes over its KV."""
        old = request.attempt
        assert old
        # The old job is released last, so that the new one can still take its blocks.
        old.assigned_workers.remove(old.decode)
        self._deactivate(request, Release)
        attempt = self.begin(request, placement, old.id)
        self._send(old.decode.name, Release(old.id))
        return attempt

    def uses(self, worker: WorkerState) -> bool:
        return bool(worker.reported.sequences or self.requests_needing(worker))

    def worker_reported(
        self, name: str, report: events.Report, packed_tokens: Iterable[tuple[int, int, int]] = ()
    ) -> None:
        """`packed_tokens` precede the events. Each is an attempt id, a position and a token id."""
        worker = self.cluster.workers[name]
        before, had_backlog = worker.load, bool(worker.load.num_prefills or worker.prefills)
        self.cluster.record(worker, report)
        # A request's callback may end or pause it. That must not place or preempt others while
        # the report is half handled. Dispatch runs later, when the worker reports `Ended`.
        self._placer.is_suspended = True
        try:
            self._add_packed_tokens(worker, packed_tokens)
            for event in report.events:
                self._handle_event(worker, event)
        finally:
            self._placer.is_suspended = False
        # Most reports only carry tokens and free no room, so the policy is not asked again.
        is_routine = all(type(each) is Token and not each.finish_reason for each in report.events)
        if has_changed := not is_routine or worker.load.blocks < before.blocks:
            self.migrator.advance()
        self._placer.dispatch_after_report(worker, has_changed, had_backlog)

    def tick(self) -> None:
        """Rebalance the pools, and fail requests that have had no worker for too long."""
        now_s, capacity_tokens = self._clock_s(), self.cluster.capacity_tokens
        self.rebalancer.tick(now_s)
        self.cluster.tick(now_s)
        self.running_shares.tick(now_s)
        self.recent_routes.tick(now_s)
        self.migrator.advance()
        self.migrator.rebalance()
        self._slo_updater.tick()
        for request in list(self.queue):
            if request.demand.required_tokens <= capacity_tokens:
                request.unservable_since_s = None
            elif request.unservable_since_s is None:
                request.unservable_since_s = now_s
            elif capacity_tokens and _may_end_early(request):
                if now_s - request.unservable_since_s >= OUTGROWN_TIMEOUT_S:
                    self._end(request, Release)
                    request.finish_reason = "length"
                    request.on_change()
            elif now_s - request.unservable_since_s >= UNSERVABLE_TIMEOUT_S:
                reason = f"No worker could serve the request for {UNSERVABLE_TIMEOUT_S:g} s."
                self._fail(request, Unavailable(reason))
        self._placer.dispatch()

    def _count_uncached(self, request: Request) -> None:
        uncached_tokens = 0
        if not choices.follows_first_choice(request):
            cached_tokens = self.cluster.max_cached_tokens(request.short_hashes)
            uncached_tokens = len(request.prompt_ids) - cached_tokens
        # A fully cached prompt still costs a block, or such prompts could overtake without limit.
        request.uncached_tokens = max(uncached_tokens, BLOCK_TOKENS)

    def begin(self, request: Request, placement: Placement, donor_id: int | None = None) -> Attempt:
        """Start an attempt at a request that is neither queued nor running."""
        self.suspects.record_attempt(request)
        generated_ids = [token.token_id for token in request.tokens]
        attempt = Attempt(next(self._attempt_ids), placement, generated_ids, donor_id=donor_id)
        demand = request.demand
        cached = reserve(self.cluster, attempt.id, demand, placement)
        attempt.fetched_tokens = demand.num_prefill_tokens - cached[attempt.decode]
        if request.attempt is None:
            request.first_cached_tokens = cached[attempt.prefill]
        request.attempt, request.unservable_since_s = attempt, None
        request.fast_path_from_position = len(generated_ids) + CRASH_RESET_TOKENS
        self.active[attempt.id] = request
        self.running_shares.add(request)
        work_s = attempt.prefill.reservations[attempt.id].prefill_s
        self.running_shares.charge_prefill(request.tenant, work_s)
        self.recent_routes.add(placement.reason, len(request.prompt_ids))
        self.attempts += 1
        request.enter(RequestState.PREFILLING, self._clock_s())
        self._send_job(request, attempt, attempt.prefill)
        return attempt

    def _send_job(self, request: Request, attempt: Attempt, worker: WorkerState) -> None:
        job = Job(
            attempt.id,
            request.prompt_ids,
            attempt.generated_ids,
            request.sampling,
            prefill_only=worker is not attempt.decode,
            kv_source="" if worker is attempt.prefill else attempt.prefill.address,
            cache_scope=request.cache_scope,
            is_redundant_copy=worker is attempt.placement.redundant_copy_on,
            tenant=request.tenant,
            donor_id=attempt.donor_id if worker is attempt.prefill else None,
            tiles=request.tiles,
            kv_follower_ports=() if worker is attempt.prefill else attempt.prefill.follower_ports,
        )
        attempt.assigned_workers.append(worker)
        self._send(worker.name, job)

    def _add_packed_tokens(
        self, worker: WorkerState, packed_tokens: Iterable[tuple[int, int, int]]
    ) -> None:
        """The router's hottest loop. A stream that is well under way only has its token added."""
        active, tenant_tokens = self.active, self.running_shares.tokens
        for attempt_id, position, token_id in packed_tokens:
            if (request := active.get(attempt_id)) is None:
                continue
            tokens = request.tokens
            if position == len(tokens) and position >= request.fast_path_from_position:
                tokens.append(plain_token(token_id))
                tenant_tokens[request.tenant] += 1
                if (buffer := request.relay_buffer) is None:
                    request.on_change()
                else:
                    buffer.append(request.relay_id)
                    buffer.append(token_id)
            else:
                self._handle_event(worker, Token(attempt_id, position, plain_token(token_id), None))
        self.on_packed_tokens()

    def _handle_event(self, worker: WorkerState, event: events.Event) -> None:
        if request := self.active.get(event.attempt_id):
            state = request.state
            self._handle(request, worker, event)
            if request.state is not state and request.num_choices > 1:
                self._placer.queue_changed()  # The other choices may now go.

    def _handle(self, request: Request, worker: WorkerState, event: events.Event) -> None:
        attempt = request.attempt
        assert attempt
        match event:
            # Both workers report the first token. Only one copy is used.
            case Token() if event.position == len(request.tokens):
                if not _waits_for_decode_worker(attempt, worker, event):
                    self._add_token(request, attempt, event)
                elif request.state is RequestState.PREFILLING:
                    request.enter(RequestState.TRANSFERRING, self._clock_s())
            case events.Accepted() if worker is attempt.prefill:
                if request.image_files:
                    self._send(worker.name, Images(attempt.id, request.image_files))
                if attempt.is_split:
                    self._send_job(request, attempt, attempt.decode)
            case events.KvReceived():
                attempt.kv_bytes, attempt.has_kv = event.kv_bytes, True
                self.kv_bytes += event.kv_bytes
                now_s, has_waited = self._clock_s(), request.state is RequestState.TRANSFERRING
                waited_s = now_s - request.state_since_s if has_waited else 0
                worker.record_fetch(attempt.fetched_tokens, waited_s)
                request.enter(RequestState.DECODING, now_s)
                self._end_job(attempt, attempt.prefill, Release)
            case events.Ended() if attempt.needs(worker):
                attempt.assigned_workers.remove(worker)
                if event.reason == EndReason.NO_CAPACITY:
                    self._requeue(request)
                elif event.reason == EndReason.INVALID_GRAMMAR:
                    self._fail(request, InvalidRequest(event.detail))
                elif event.reason == EndReason.FAILED:
                    self._fail(request, Unavailable(event.detail))
                else:
                    if event.reason == EndReason.TRANSFER_FAILED:
                        request.failed_transfers += 1
                        self._avoid_failed_pair(attempt, event.detail)
                    self.recover(request)

    def _add_token(self, request: Request, attempt: Attempt, token: Token) -> None:
        request.tokens.append(token.sampled)
        self.running_shares.add_token(request)
        request.finish_reason = token.finish_reason
        attempt_tokens = len(request.tokens) - len(attempt.generated_ids)
        if attempt_tokens == 1:
            self._finish_prefill(request, attempt, token)
        if attempt_tokens == CRASH_RESET_TOKENS:
            request.crashes = 0
        if request.finish_reason:
            self._end(request, Release)
        elif request.state is RequestState.PREFILLING:
            state = RequestState.TRANSFERRING if attempt.is_split else RequestState.DECODING
            request.enter(state, self._clock_s())
        request.on_change()

    def _finish_prefill(self, request: Request, attempt: Attempt, token: Token) -> None:
        worker = attempt.prefill
        worker.prefills.pop(attempt.id, None)
        if worker.role is Role.DECODE:
            worker.borrowed_for.discard(attempt.id)
        if token.position == 0:
            request.cached_tokens = token.sampled.cached_tokens
            if request.is_resubmitted:  # Do not count hits on its own earlier attempt.
                request.cached_tokens = min(request.cached_tokens, request.first_cached_tokens)
            worker.prompt_tokens += len(request.prompt_ids)
            worker.cached_tokens += request.cached_tokens

    def _avoid_failed_pair(self, attempt: Attempt, cause: str) -> None:
        prefill, decode = attempt.prefill, attempt.decode
        if prefill not in decode.failed_fetch_until_s:
            _log.warning("%s cannot fetch KV from %s: %s", decode.name, prefill.name, cause)
        decode.failed_fetch_until_s[prefill] = self._clock_s() + UNREACHABLE_FOR_S

    def recover(self, request: Request) -> None:
        """Give up on a request's attempt, and queue it again. This does not dispatch."""
        request.recoveries += 1
        self.recoveries += not request.is_pre_copy
        if request.crashes < MAX_CRASHES:
            self._requeue(request)
        else:
            reason = f"{MAX_CRASHES} workers in a row were lost while computing this request."
            self._fail(request, Unavailable(reason))

    def _requeue(self, request: Request) -> None:
        self._deactivate(request, Cancel)
        if not request.is_pre_copy:
            request.enter(RequestState.QUEUED, self._clock_s())
            self.queue.add_first(request)
            self._placer.queue_changed()

    def _fail(self, request: Request, error: PhasesplitError) -> None:
        self._end(request, Cancel)
        request.error = error
        request.on_change()

    def _end(self, request: Request, command: EndCommand) -> None:
        if (
            request.state is not RequestState.INACTIVE
            and request.tokens
            and not request.is_pre_copy
        ):
            self.cluster.record_reply(len(request.tokens))
        self._deactivate(request, command)

    def _deactivate(self, request: Request, command: EndCommand) -> None:
        """Take the request out of the queue, or off its workers."""
        if request.state is RequestState.QUEUED:
            self.queue.remove(request)
        elif request.is_running and (attempt := request.attempt):
            del self.active[attempt.id]
            self.running_shares.remove(request)
            attempt.prefill.prefills.pop(attempt.id, None)
            if attempt.decode not in attempt.assigned_workers:
                # It was never sent its job, so no report will clear the reservation.
                attempt.decode.cancel_reservation(attempt.id)
            for worker in (attempt.decode, attempt.prefill):
                worker.borrowed_for.discard(attempt.id)
                self._end_job(attempt, worker, command)
        request.enter(RequestState.INACTIVE, self._clock_s())

    def _end_job(self, attempt: Attempt, worker: WorkerState, command: EndCommand) -> None:
        if worker in attempt.assigned_workers:
            attempt.assigned_workers.remove(worker)
            self._send(worker.name, command(attempt.id))


def _waits_for_decode_worker(attempt: Attempt, worker: WorkerState, token: Token) -> bool:
    """Whether to drop the prefill worker's copy of the first token, and use the decode worker's.

    The second token waits for the decode worker's current step, and then for one more. If that
    would exceed the ITL target, the stream begins a step later instead, which counts in its TTFT.
    """
    decode = attempt.decode
    if worker is decode or token.position or token.finish_reason:
        return False
    step_s = decode.decode_s * decode.cost_model.tail_factor
    is_limited = decode.limits.itl_s < math.inf
    return is_limited and (decode.load.num_prefills > 0 or 2 * step_s > decode.limits.itl_s)


def _may_end_early(request: Request) -> bool:
    return request.is_open_ended and len(request.tokens) >= max(1, request.sampling.min_tokens)
