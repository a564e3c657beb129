"""Takes each request from the queue to its last token, through as many attempts as it needs.

Every failure has one remedy: the request goes back to the head of the queue with its tokens.
"""

import itertools
import logging
from collections.abc import Callable

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.errors import InvalidRequest, PhasesplitError, Unavailable
from phasesplit.core.events import (
    Accepted,
    Cancel,
    Command,
    Ended,
    EndReason,
    Event,
    Images,
    Job,
    KvReceived,
    Report,
    Token,
)
from router.scheduling.cluster_state import Role, Slo, WorkerState
from router.scheduling.deadlines import check_deadline
from router.scheduling.fair_queue import MAX_QUEUED, FairQueue
from router.scheduling.placement import Placement
from router.scheduling.policies import Policy
from router.scheduling.rebalancer import Bookkeeper
from router.scheduling.request import Attempt, Request

MAX_CRASHES = 5
SUSPECT_AFTER_CRASHES = 2
CRASH_RESET_TOKENS = 16
"""A request that gets this far in one attempt did not cause the crashes before it."""
UNSERVABLE_TIMEOUT_S = 900.0
UNREACHABLE_FOR_S = 30.0

_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        policy: Policy,
        send: Callable[[str, Command], None],
        clock_s: Callable[[], float],
        first_attempt_id: int,
        max_queued: int = MAX_QUEUED,
        slo: Slo | None = None,
    ) -> None:
        self.books = Bookkeeper(policy, slo or Slo(), send, clock_s())
        self.cluster = self.books.cluster
        self.queue = FairQueue(max_queued)
        self.active: dict[int, Request] = {}
        """By the id of the attempt that is under way."""
        self.peak_capacity_tokens = 0
        """The most that the pools have been able to serve. A worker's restart does not lower it."""
        self.kv_bytes = self.recoveries = 0
        """Totals since the start."""
        self._policy = policy
        self._send = send
        self._clock_s = clock_s
        self._attempt_ids = itertools.count(first_attempt_id)
        self._suspect: Request | None = None

    def check_deadline(self, request: Request, left_s: float, min_output_tokens: int) -> None:
        self._count_uncached(request)
        self.queue.assign_priority(request)
        others = itertools.chain(self.queue, self.active.values())
        check_deadline(self.cluster, request, others, left_s, min_output_tokens)

    def submit(self, request: Request) -> None:
        """The caller has checked the room and the deadline, once for all the choices of a call."""
        if request.finish_reason:
            return  # It was resumed after its last token.
        request.enter("queue_s", self._clock_s())
        self._count_uncached(request)
        if request.tokens:
            self.queue.add_first(request)
        else:
            self.queue.add(request, len(self.cluster.workers))
        self._dispatch()

    def cancel(self, request: Request) -> None:
        """Stop all work on a request. Harmless if it is over."""
        self._end(request)
        self._dispatch()

    def worker_joined(self, worker: WorkerState) -> None:
        self.books.add_worker(worker)
        self.peak_capacity_tokens = max(self.peak_capacity_tokens, self.cluster.capacity_tokens)
        self._dispatch()

    def worker_left(self, name: str) -> None:
        worker = self.cluster.workers.pop(name)
        for request in self.active.values():
            if request.attempt and worker in request.attempt.assigned_workers:
                request.attempt.assigned_workers.remove(worker)
        self.evict(worker, crashed=True)

    def set_draining(self, worker: WorkerState, draining: bool) -> None:
        worker.draining = draining
        self._dispatch()

    def evict(self, worker: WorkerState, crashed: bool = False) -> None:
        """Resubmit every request that still needs this worker."""
        # Youngest first, so that the oldest ends up at the head of the queue.
        for request in reversed(list(self.active.values())):
            if (attempt := request.attempt) and attempt.needs(worker):
                computing = attempt.prefill if request.stage == "prefill_s" else attempt.decode
                request.crashes += crashed and worker is computing
                self._recover(request)
        self._dispatch()

    def uses(self, worker: WorkerState) -> bool:
        attempts = (request.attempt for request in self.active.values())
        return bool(worker.reported.sequences) or any(
            each and each.needs(worker) for each in attempts
        )

    def worker_reported(self, name: str, report: Report) -> None:
        worker = self.cluster.workers[name]
        blocks_before = worker.load.blocks
        worker.record(report)
        for event in report.events:
            if request := self.active.get(event.attempt_id):
                self._handle(request, worker, event)
        # Most reports only carry tokens, and a full cluster would ask the policy in vain for each.
        is_routine = all(type(each) is Token and not each.finish_reason for each in report.events)
        if not is_routine or worker.load.blocks < blocks_before:
            self._dispatch()

    def tick(self) -> None:
        """Let the books age, and fail what has had no worker for too long."""
        now_s, capacity_tokens = self._clock_s(), self.cluster.capacity_tokens
        self.books.tick(now_s)
        for request in list(self.queue):
            if request.demand.total_tokens <= capacity_tokens:
                request.unservable_since_s = None
            elif request.unservable_since_s is None:
                request.unservable_since_s = now_s
            elif now_s - request.unservable_since_s >= UNSERVABLE_TIMEOUT_S:
                reason = f"No worker could serve the request for {UNSERVABLE_TIMEOUT_S:g} s."
                self._fail(request, Unavailable(reason))
        self._dispatch()

    def _count_uncached(self, request: Request) -> None:
        new_tokens = len(request.prompt_ids) - self.cluster.max_cached_tokens(request.short_hashes)
        # If cached prompts were free, they could pass a waiting one for ever.
        request.new_tokens = max(new_tokens, BLOCK_TOKENS)

    def _dispatch(self) -> None:
        """Place requests in order. One that waits for room holds the rest, so it never starves."""
        if not (self.queue and (capacity_tokens := self.cluster.capacity_tokens)):
            return

        def may_go(request: Request) -> bool:
            # One that waits for a larger worker to come back, and not for room, lets others pass.
            is_too_long = request.demand.total_tokens > capacity_tokens
            return not (is_too_long or self._must_wait_its_turn(request))

        while request := next(filter(may_go, self.queue), None):
            if (placement := self._policy.place(self.cluster, request.demand)) is None:
                break
            self.queue.shares.charge(request.tenant, request.new_tokens)
            self.queue.remove(request)
            self._begin(request, placement)

    def _must_wait_its_turn(self, request: Request) -> bool:
        """Suspects run one at a time, so that only the guilty one uses up its tries."""
        suspect = self._suspect
        is_taken = suspect and suspect.stage not in (None, "queue_s") and _is_suspect(suspect)
        return bool(is_taken) and _is_suspect(request)

    def _begin(self, request: Request, placement: Placement) -> None:
        if _is_suspect(request):
            self._suspect = request
        generated_ids = [token.token_id for token in request.tokens]
        attempt, demand = Attempt(next(self._attempt_ids), placement, generated_ids), request.demand
        prefill_has_tokens, decode_has_tokens = self.books.book(attempt.id, demand, placement)
        attempt.fetched_tokens = demand.num_prefill_tokens - decode_has_tokens
        if request.attempt is None:
            request.first_cached_tokens = prefill_has_tokens
        request.attempt, request.unservable_since_s = attempt, None
        self.active[attempt.id] = request
        request.enter("prefill_s", self._clock_s())
        self._send_job(request, attempt, attempt.prefill)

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
            virtual_time=request.virtual_time,
            tiles=request.tiles,
        )
        attempt.assigned_workers.append(worker)
        self._send(worker.name, job)

    def _handle(self, request: Request, worker: WorkerState, event: Event) -> None:
        attempt = request.attempt
        assert attempt
        match event:
            # Both workers report the first token. Whichever comes second is dropped here.
            case Token() if event.position == len(request.tokens):
                self._add_token(request, attempt, event)
            case Accepted() if worker is attempt.prefill:
                if request.image_files:
                    self._send(worker.name, Images(attempt.id, request.image_files))
                if attempt.is_split:
                    self._send_job(request, attempt, attempt.decode)
            case KvReceived():
                attempt.kv_bytes, attempt.has_kv = event.kv_bytes, True
                self.kv_bytes += event.kv_bytes
                now_s, has_waited = self._clock_s(), request.stage == "transfer_s"
                waited_s = now_s - request.stage_began_s if has_waited else 0
                worker.record_fetch(attempt.fetched_tokens, waited_s)
                request.enter("decode_s", now_s)
                self._release(attempt, attempt.prefill)
            case Ended() if attempt.needs(worker):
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
                        self._avoid_failed_link(attempt, event.detail)
                    self._recover(request)

    def _add_token(self, request: Request, attempt: Attempt, token: Token) -> None:
        request.tokens.append(token.sampled)
        request.finish_reason = token.finish_reason
        attempt_tokens = len(request.tokens) - len(attempt.generated_ids)
        if attempt_tokens == 1:
            self._finish_prefill(request, attempt, token)
        if attempt_tokens == CRASH_RESET_TOKENS:
            request.crashes = 0
        if token.finish_reason:
            self._end(request)
        elif request.stage == "prefill_s":
            request.enter("transfer_s" if attempt.is_split else "decode_s", self._clock_s())
        request.on_change()

    def _finish_prefill(self, request: Request, attempt: Attempt, token: Token) -> None:
        worker = attempt.prefill
        if worker.role is Role.DECODE:
            worker.borrowed_for.discard(attempt.id)
        if token.position == 0:
            request.cached_tokens = token.sampled.cached_tokens
            if request.is_resubmitted:  # It has also found its own earlier work.
                request.cached_tokens = min(request.cached_tokens, request.first_cached_tokens)
            worker.prompt_tokens += len(request.prompt_ids)
            worker.cached_tokens += request.cached_tokens

    def _avoid_failed_link(self, attempt: Attempt, cause: str) -> None:
        prefill, decode = attempt.prefill, attempt.decode
        if prefill not in decode.failed_fetch_until_s:
            _log.warning("%s cannot fetch KV from %s: %s", decode.name, prefill.name, cause)
        decode.failed_fetch_until_s[prefill] = self._clock_s() + UNREACHABLE_FOR_S

    def _recover(self, request: Request) -> None:
        request.recoveries += 1
        self.recoveries += 1
        if request.crashes < MAX_CRASHES:
            self._requeue(request)
        else:
            reason = f"{MAX_CRASHES} workers in a row were lost while computing this request."
            self._fail(request, Unavailable(reason))

    def _requeue(self, request: Request) -> None:
        self._stop(request)
        request.enter("queue_s", self._clock_s())
        self.queue.add_first(request)

    def _fail(self, request: Request, error: PhasesplitError) -> None:
        self._end(request)
        request.error = error
        request.on_change()

    def _end(self, request: Request) -> None:
        if request.stage:
            self.queue.shares.charge(request.tenant, len(request.tokens))
            if request.tokens:
                self.cluster.record_reply(len(request.tokens))
        self._stop(request)

    def _stop(self, request: Request) -> None:
        if request.stage == "queue_s":
            self.queue.remove(request)
        elif request.stage and (attempt := request.attempt):
            del self.active[attempt.id]
            if attempt.decode not in attempt.assigned_workers:
                # It was never asked, so no report of its own will settle the promise.
                attempt.decode.cancel_reservation(attempt.id)
            for worker in (attempt.decode, attempt.prefill):
                worker.borrowed_for.discard(attempt.id)
                self._release(attempt, worker)
        request.enter(None, self._clock_s())

    def _release(self, attempt: Attempt, worker: WorkerState) -> None:
        if worker in attempt.assigned_workers:
            attempt.assigned_workers.remove(worker)
            self._send(worker.name, Cancel(attempt.id))


def _is_suspect(request: Request) -> bool:
    return request.crashes >= SUSPECT_AFTER_CRASHES
