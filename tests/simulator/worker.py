"""A real scheduler around a toy model, whose every token depends on all the KV in its blocks.

The KV also depends on the tenant, whose number is in the seed, so a block of another is wrong.
"""

from collections import deque

from phasesplit.core.blocks import BLOCK_TOKENS
from phasesplit.core.events import Cancel, EndReason
from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_cost import StepCostModel
from phasesplit.core.step_io import StepOutput
from phasesplit.engine.scheduling.scheduler import Scheduler

POISON = 999
STOP = 0
_VOCABULARY = 60
_FRAME_TOKENS = 24


def tenant_of(sampling):
    return sampling.seed >> 32


def _kv_of(token_id, earlier_kv):
    return hash((token_id, earlier_kv))


def _choose(kv, sampling, position):
    return hash((*kv, sampling.seed, position)) % _VOCABULARY


def undisturbed(prompt_ids, sampling):
    """The reply, computed with no cache, scheduler or network."""
    kv, ids = [], list(prompt_ids)
    for position in range(sampling.max_tokens):
        for token_id in ids[len(kv) :]:
            kv.append(_kv_of(token_id, kv[-1] if kv else tenant_of(sampling)))
        ids.append(_choose(kv, sampling, position))
        if ids[-1] in sampling.stop_token_ids:
            break
    return ids[len(prompt_ids) :]


class Worker:
    """One life of a worker's process."""

    def __init__(self, world, name):
        chance = world.chance
        self.name, self.is_alive, self.link = name, True, None
        self.scheduler = Scheduler(
            world.blocks[name], chance.choice(world.STEP_TOKENS), chance.choice(world.MAX_SEQUENCES)
        )
        self.steps = 0
        self.scheduler.cost_model = StepCostModel(
            *(coefficient_s * chance.uniform(0.5, 2) for coefficient_s in StepCostModel()[:5])
        )
        self._world = world
        self._cache = [-1] * (world.blocks[name] * BLOCK_TOKENS)
        self._steps_in_flight = chance.choice([1, 2])
        self._is_stepping = self._is_reporting = False
        self._last_choice, self._reported_blocks = {}, 0

    @property
    def is_stale(self):
        """Whether its state differs from its last report."""
        return self.scheduler.has_report or self._reported_blocks != self.scheduler.pool.used_blocks

    def relink(self, link):
        self.link = link
        self.scheduler.pool.report_again()
        for attempt_id in list(self.scheduler.sequences):
            self.handle_command(Cancel(attempt_id))
        self._report_soon(is_heartbeat=True)

    def handle_command(self, command):
        if (sequence := self.scheduler.apply(command)) and sequence.awaiting_kv:
            self._world.clock.run_process(self._take_over(sequence))
        self._wake()

    def _wake(self):
        if not self._is_stepping:
            self._is_stepping = True
            self._world.clock.after(0, self._world.clock.run_process, self._run_steps())
        self._report_soon()

    def _report_soon(self, is_heartbeat=False):
        def report():
            self._is_reporting = False
            if self.link and self.is_alive:
                self._reported_blocks = self.scheduler.pool.used_blocks
                self._world.report(self, self.link, self.scheduler.report())

        if (self.scheduler.has_report or is_heartbeat) and not self._is_reporting:
            self._is_reporting = True
            self._world.clock.after(self._world.delay_s() / 4, report)

    def _run_steps(self):
        launched = deque()
        while self.is_alive and ((step := self.scheduler.plan()) or launched):
            self._report_soon()
            launched += [step] if step else []
            if len(launched) >= (self._steps_in_flight if step else 1):
                yield (took_s := 4 * self._world.delay_s())
                if self.is_alive:
                    self._compute(launched.popleft(), took_s)
        self._is_stepping = False
        self._report_soon()

    def _compute(self, step, took_s):
        if any(POISON in chunk.sequence.token_ids and chunk.samples for chunk in step):
            self._world.crash(self, by_poison=True)
            return
        self.steps += 1
        sampled = []
        for chunk in step:
            sequence, cache = chunk.sequence, self._cache
            slots = self._slots(sequence)[: chunk.end]
            self._check_private(slots[chunk.start :])
            for position in range(chunk.start, chunk.end):
                token_id = (
                    self._last_choice[sequence]
                    if chunk.follows_step
                    else sequence.token_ids[position]
                )
                cache[slots[position]] = _kv_of(
                    token_id, cache[slots[position - 1]] if position else sequence.job.tenant[0]
                )
            if chunk.samples:
                choice = _choose(
                    [cache[slot] for slot in slots], chunk.sampling, chunk.next_position
                )
                self._last_choice[sequence] = choice
                sampled.append(SampledToken(choice))
        self.scheduler.commit(step, StepOutput(sampled), took_s)

    def _take_over(self, sequence):
        """As with copy threads, a frame that has begun is finished even after a cancel."""
        world, job = self._world, sequence.job
        self.scheduler.begin_transfer(sequence)
        yield world.delay_s()
        sender = world.workers[job.kv_source]
        source, done_tokens = sender.scheduler.sequences.get(job.attempt_id), sequence.cached_tokens
        if source:
            sender.scheduler.begin_transfer(source)

        def is_flowing():
            is_wanted = source and not (source.ended or sequence.ended)
            return is_wanted and sender.is_alive and self.is_alive and world.can_fetch(self, sender)

        while is_flowing() and not (
            done_tokens == sequence.num_prefill_tokens and source.first_sampled
        ):
            end = max(done_tokens, min(done_tokens + _FRAME_TOKENS, source.num_computed_tokens))
            yield 2 * world.delay_s()
            frame = [sender._cache[slot] for slot in sender._slots(source)[done_tokens:end]]
            yield world.delay_s()
            self._check_private(slots := self._slots(sequence)[done_tokens:end])
            for slot, kv in zip(slots, frame, strict=True):
                self._cache[slot] = kv
            done_tokens = end
        is_whole = source and done_tokens == sequence.num_prefill_tokens and source.first_sampled
        if source:
            sender.scheduler.finish_transfer(source)
            sender._wake()
        if is_whole and not sequence.ended:
            self.scheduler.receive_kv(
                sequence, source.first_sampled, done_tokens - sequence.cached_tokens
            )
        elif not sequence.ended:
            yield world.chance.choice([0, 10])  # An error, or a stall.
            self.scheduler.end(sequence, EndReason.TRANSFER_FAILED)
        self.scheduler.finish_transfer(sequence)
        self._wake()

    def _check_private(self, slots):
        shared = self.scheduler.pool._hash_by_block
        assert not any(slot // BLOCK_TOKENS in shared for slot in slots), (
            "a shared block was written"
        )

    def _slots(self, sequence):
        # A late write changes a token only with very bad luck, so each access is checked.
        assert all(self.scheduler.pool._ref_counts[b] for b in sequence.blocks), (
            "a free block was used"
        )
        starts = (block * BLOCK_TOKENS for block in sequence.blocks)
        return [slot for start in starts for slot in range(start, start + BLOCK_TOKENS)]
