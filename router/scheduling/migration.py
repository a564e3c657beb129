"""Live migration: moves decoding requests off a worker with their KV, instead of recomputing it.

A move is an ordinary split attempt whose prefill worker is the request's old decode worker. Its job
inherits the old attempt's full blocks, so it computes only the last partial one.

As in a virtual machine's live migration, most of the data is copied first, while the stream goes
on. That pre-copy is a request of its own for two more tokens, which leaves the KV in the target's
prefix cache. The move itself then fetches only the newest blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from phasesplit.core.events import WorkerLoad
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.sampling import SamplingParams
from router.scheduling.placement import Placement, Reason
from router.scheduling.policies import Policy
from router.scheduling.request import Attempt, Request, RequestState
from router.scheduling.worker_state import WorkerState

if TYPE_CHECKING:
    from router.scheduling.dispatcher import Dispatcher

_MAX_MOVES = 4
"""From one worker at a time. More would share its connections, and each would pause longer."""
_MIN_LEFT_TOKENS = 16
"""A stream with fewer tokens left is not moved to rebalance, since it is about to end."""
_STEP_TIMEOUT_S = 2.0
"""A source that finishes no step for this long has all its requests resubmitted instead."""


@dataclass
class _Move:
    attempt: Attempt
    """The request's attempt on the source or, once it has been moved, its new one."""
    target: WorkerState
    pre_copy: Request | None


class Migrator:
    def __init__(
        self, dispatcher: "Dispatcher", policy: Policy, clock_s: Callable[[], float]
    ) -> None:
        self._dispatcher = dispatcher
        self._policy = policy
        self._clock_s = clock_s
        self._moves: dict[WorkerState, dict[Request, _Move]] = {}
        """The moves under way, by source."""
        self._emptying: set[WorkerState] = set()
        self._last_change: dict[WorkerState, tuple[WorkerLoad, float]] = {}
        """Each source's reported load, which every step changes, and when it last changed."""

    def empty(self, worker: WorkerState) -> None:
        """Start moving all requests off a draining worker."""
        self._emptying.add(worker)
        self._moves.setdefault(worker, {})
        self.advance()

    def rebalance(self) -> None:
        """Start the moves that the policy asks for. A stream that cannot move stays as it is."""
        cluster, policy = self._dispatcher.cluster, self._policy
        streams: dict[WorkerState, list[Request]] = {
            source: [] for source in cluster.serving if policy.should_shed_streams(source)
        }
        for request in self._dispatcher.active.values() if streams else ():
            if request.attempt and request.attempt.decode in streams:
                streams[request.attempt.decode].append(request)
        for source, requests in streams.items():
            moves = self._moves.setdefault(source, {})
            for request in filter(_is_worth_moving, requests):
                if len(moves) == _MAX_MOVES or not _has_room_to_send(source):
                    break
                if request not in moves:
                    if not (target := policy.better_decode_worker(cluster, request.demand, source)):
                        break
                    self._start_move(request, source, target)

    def advance(self) -> None:
        """Take each move as far as it can go now. Call this whenever the workers have reported."""
        for source, moves in list(self._moves.items()):
            is_connected = self._dispatcher.cluster.is_connected(source)
            if not (is_connected and source.draining):
                self._emptying.discard(source)
                self._last_change.pop(source, None)
            if source in self._emptying and self._is_stuck(source):
                self._dispatcher.resubmit(self._dispatcher.requests_needing(source))
            for request, move in list(moves.items()):
                if not (is_connected and self._continue(request, move, source)):
                    self._cancel_pre_copy(moves.pop(request))
            if source in self._emptying:
                self._start_moves(source, moves)
            elif not moves:
                del self._moves[source]

    def _is_stuck(self, source: WorkerState) -> bool:
        load, since_s = self._last_change.get(source, (None, 0.0))
        if load == source.reported:
            return self._clock_s() - since_s > _STEP_TIMEOUT_S
        self._last_change[source] = source.reported, self._clock_s()
        return False

    def _start_moves(self, source: WorkerState, moves: dict[Request, _Move]) -> None:
        """Whatever cannot be moved with its KV is resubmitted."""
        unmovable = []
        for request in self._dispatcher.requests_needing(source):
            attempt = request.attempt
            if request in moves or request.is_pre_copy or not (attempt and request.is_running):
                continue
            is_decoding = request.state is RequestState.DECODING
            # Wait for a held first token, which may carry the prompt's logprobs, or for the last.
            awaits_token = not request.tokens or request.demand.wants_one_token
            awaits_state = bool(request.cache_scope) and _lacks_saved_state(request)
            if is_decoding and (len(moves) == _MAX_MOVES or awaits_token or awaits_state):
                continue
            can_move = is_decoding and not _lacks_saved_state(request)
            if can_move and (target := self._target_for(request, source)):
                self._start_move(request, source, target)
            else:
                unmovable.append(request)
        self._dispatcher.resubmit(unmovable)

    def _start_move(self, request: Request, source: WorkerState, target: WorkerState) -> None:
        attempt = request.attempt
        assert attempt
        move = _Move(attempt, target, self._pre_copy(request, attempt, target))
        self._moves[source][request] = move
        self._continue(request, move, source)  # With no pre-copy, it moves now.

    def _continue(self, request: Request, move: _Move, source: WorkerState) -> bool:
        """Return whether the move is still under way."""
        attempt, target = move.attempt, move.target
        if request.attempt is not attempt or not request.is_running or not attempt.needs(source):
            return False
        if attempt.decode is target or (move.pre_copy and move.pre_copy.is_running):
            return True
        demand = request.demand
        if demand.wants_one_token or not self._can_take(target, request, source):
            return False
        if not (source.draining or _has_room_to_send(source)):
            return False
        move.attempt = self._dispatcher.move(request, Placement(source, target, Reason.MIGRATED))
        return True

    def _target_for(self, request: Request, source: WorkerState) -> WorkerState | None:
        cluster = self._dispatcher.cluster
        pool = cluster.decode_pool or (cluster.serving if cluster.allows_borrowing else [])
        fitting = (worker for worker in pool if self._can_take(worker, request, source))
        return min(fitting, key=lambda worker: worker.all_decodes_s, default=None)

    def _can_take(self, target: WorkerState, request: Request, source: WorkerState) -> bool:
        demand, is_serving = request.demand, self._dispatcher.cluster.is_serving(target)
        return is_serving and demand.fits(target, True) and demand.can_transfer(source, target)

    def _pre_copy(self, request: Request, attempt: Attempt, target: WorkerState) -> Request | None:
        if not request.cache_scope:
            return None
        # With only one more token, the request would end before its KV had been fetched.
        sampling = SamplingParams(max_tokens=len(request.tokens) + 2)
        copy = Request(
            request.prompt_ids,
            sampling,
            tenant=request.tenant,
            cache_scope=request.cache_scope,
            short_hashes=request.short_hashes,
            tiles=request.tiles,
            image_files=request.image_files,
            resumed_ids=[token.token_id for token in request.tokens],
            is_pre_copy=True,
        )
        self._dispatcher.begin(copy, Placement(attempt.decode, target, Reason.MIGRATED), attempt.id)
        return copy

    def _cancel_pre_copy(self, move: _Move) -> None:
        if move.pre_copy and move.pre_copy.is_running:
            self._dispatcher.cancel(move.pre_copy)


def _is_worth_moving(request: Request) -> bool:
    """Choices stay, because they share their prompt's KV with each other."""
    is_decoding = request.state is RequestState.DECODING and not request.is_pre_copy
    left_tokens = request.sampling.max_tokens - len(request.tokens)
    has_begun = is_decoding and bool(request.tokens) and not _lacks_saved_state(request)
    return has_begun and request.num_choices == 1 and left_tokens >= _MIN_LEFT_TOKENS


def _lacks_saved_state(request: Request) -> bool:
    """Whether its worker would have to prefill it all again, for want of a recurrent state.

    A decode worker saves the first when it computes the token after a block boundary.
    """
    attempt = request.attempt
    if not (attempt and attempt.decode.rules.has_state):
        return False
    boundary = blocks_for(len(request.prompt_ids) + len(attempt.generated_ids)) * BLOCK_TOKENS
    return not request.cache_scope or request.length < boundary + 2


def _has_room_to_send(source: WorkerState) -> bool:
    """A move takes a second sequence slot on its source, and a block for the newest tokens."""
    return source.has_room(blocks=2 * source.rules.num_groups, generates=False)
