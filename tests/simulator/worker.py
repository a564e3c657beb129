"""A real scheduler around the toy model."""

from collections import deque

from phasesplit.core.events import Cancel, EndReason
from phasesplit.core.kv.blocks import BLOCK_TOKENS, blocks_for
from phasesplit.core.kv.cache_rules import NO_BLOCK
from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_cost import StepCostModel
from phasesplit.core.step_io import StepOutput
from phasesplit.engine.scheduling.scheduler import Scheduler
from tests.simulator.drafts import NoisySpeculator
from tests.simulator.tier import Tier
from tests.simulator.toy_model import POISON, choose, kv_of, visible

_FRAME_TOKENS = 24


class Worker:
    """One life of a worker's process."""

    def __init__(self, world, name):
        chance = world.chance
        self.name, self.is_alive, self.link = name, True, None
        step_tokens, sequences = map(chance.choice, (world.STEP_TOKENS, world.MAX_SEQUENCES))
        self._rules = world.rules._replace(max_inflight_tokens=2 * step_tokens)
        blocks = world.blocks[name] * self._rules.num_groups
        self.scheduler = Scheduler(blocks, step_tokens, sequences, self._rules)
        self.steps = 0
        self.scheduler.cost_model = StepCostModel(
            *(coefficient_s * chance.uniform(0.5, 2) for coefficient_s in StepCostModel()[:5])
        )
        self._world = world
        self._cache = [-1] * (blocks * BLOCK_TOKENS)
        self._states = [-1] * self.scheduler.kv.states.pool.total_blocks
        self._steps_in_flight = chance.choice([1, 2])
        if chance.random() < 0.5:
            speculator = NoisySpeculator(world, self.scheduler.kv, self._steps_in_flight)
            self.scheduler.speculator = speculator
        self._tier = Tier(world, self, self._cache, self._states) if world.disks else None
        self.scheduler.tier = self._tier and self._tier.manager
        self._is_stepping = self._is_reporting = False
        self._last_choice, self._reported_blocks = {}, 0

    @property
    def is_stale(self):
        """Whether its state differs from its last report."""
        return self.scheduler.has_report or self._reported_blocks != self.scheduler.pool.used_blocks

    def relink(self, link):
        self.link = link
        self.scheduler.report_again()
        for attempt_id in list(self.scheduler.sequences):
            self.handle_command(Cancel(attempt_id))
        self._report_soon(is_heartbeat=True)

    def handle_command(self, command):
        if (sequence := self.scheduler.apply(command)) and sequence.awaiting_kv:
            self._world.clock.run_process(self._take_over(sequence))
        elif sequence and sequence.is_loading:
            self._world.clock.run_process(self._tier.load(sequence))
        self.wake()

    def wake(self):
        if not self._is_stepping:
            self._is_stepping = True
            self._world.clock.after(0, self._world.clock.run_process, self._run_steps())
        self._report_soon()

    def _report_soon(self, is_heartbeat=False):
        if self._tier:
            self._tier.wake()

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
            is_drafting = self.scheduler.speculator and self.scheduler.speculator.is_drafting
            while len(launched) >= (self._steps_in_flight if step and not is_drafting else 1):
                yield (took_s := 4 * self._world.delay_s())
                if not self.is_alive:
                    break
                self._compute(launched.popleft(), took_s)
                if not is_drafting:
                    break
        self._is_stepping = False
        self._report_soon()

    def _compute(self, step, took_s):
        if any(POISON in chunk.sequence.token_ids and chunk.samples for chunk in step):
            self._world.crash(self, by_poison=True)
            return
        self.steps += 1
        sampled = []
        for chunk in step:
            sequence, (start, end, token_ids, *_) = chunk.sequence, (given := chunk.to_input())
            token_ids = [self._last_choice[sequence]] if chunk.follows_step else token_ids
            for group in range(self._rules.num_groups):
                self._store_kv(chunk, token_ids, group)
            states = self._update_state(chunk, token_ids) if self._rules.has_state else None
            for length, row in enumerate(given.sampling_rows, end + 1 - len(given.sampling_rows)):
                windows = enumerate(self._rules.windows)
                seen = [
                    kv for g, w in windows for kv in self._read(sequence, g, visible(length, w))
                ]
                seen += [states[length - start]] if states else []
                self._last_choice[sequence] = choose(seen, row.sampling, row.position)
                sampled.append(SampledToken(self._last_choice[sequence]))
        self.scheduler.commit(step, StepOutput(sampled), took_s)

    def _store_kv(self, chunk, token_ids, group):
        sequence, start, values = chunk.sequence, chunk.start, []
        kv = (sequence.job.tenant[0], group)
        if start:
            # The chunk's first token attends to the earliest KV that any of them needs.
            kv = self._read(sequence, group, visible(start + 1, self._rules.windows[group])[:-1])[
                -1
            ]
        for token_id in token_ids:
            values.append(kv := kv_of(token_id, kv))
        self._write(sequence, group, range(start, chunk.end), values)

    def _update_state(self, chunk, token_ids):
        """Return the state at each position from the chunk's start to its end."""
        (source, target), pool = chunk.state_slots, self.scheduler.kv.states.pool
        assert pool._ref_counts[source] or source == NO_BLOCK, "a free state was used"
        assert pool._ref_counts[target] == 1, "a free or shared state was written"
        assert target not in pool._hash_by_block, "a saved state was written"
        first = (chunk.sequence.job.tenant[0], self._rules.state_group)
        states = [first if source == NO_BLOCK else self._states[source]]
        for token_id in token_ids:
            states.append(kv_of(token_id, states[-1]))
        self._states[target] = states[-1]
        return states

    def _take_over(self, sequence):
        """As with copy threads, a frame that has begun is finished even after a cancel."""
        world, job = self._world, sequence.job
        self.scheduler.begin_transfer(sequence)
        yield world.delay_s()
        sender = world.workers[job.kv_source]
        source = sender.scheduler.sequences.get(job.attempt_id)
        done_tokens = min(sequence.fetch_starts)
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
            frames = {}
            for group in range(self._rules.num_groups):
                positions = range(max(done_tokens, sequence.fetch_starts[group]), end)
                frames[group] = positions, sender._read(source, group, positions)
            yield world.delay_s()
            for group, frame in frames.items():
                self._write(sequence, group, *frame)
            done_tokens = end
        is_whole = source and done_tokens == sequence.num_prefill_tokens and source.first_sampled
        if is_whole and self._rules.has_state:
            self._states[sequence.state_slot] = sender._states[source.state_slot]
        if source:
            sender.scheduler.finish_transfer(source)
            sender.wake()
        if is_whole and not sequence.ended:
            self.scheduler.receive_kv(
                sequence, source.first_sampled, done_tokens - sequence.cached_tokens
            )
        elif not sequence.ended:
            yield world.chance.choice([0, 10])  # An error, or a stall.
            self.scheduler.end(sequence, EndReason.TRANSFER_FAILED)
        self.scheduler.finish_transfer(sequence)
        self.wake()

    def _read(self, sequence, group, positions):
        return [self._cache[slot] for slot in self._slots(sequence, group, positions)]

    def _write(self, sequence, group, positions, values):
        shared = self.scheduler.pool._hash_by_block
        for slot, kv in zip(self._slots(sequence, group, positions), values, strict=True):
            assert slot // BLOCK_TOKENS not in shared, "a shared block was written"
            self._cache[slot] = kv

    def _slots(self, sequence, group, positions):
        # A late write changes a token only with very bad luck, so each access is checked.
        table, counts = (
            sequence.blocks[group :: sequence.num_groups],
            self.scheduler.pool._ref_counts,
        )
        used = (
            table[positions.start // BLOCK_TOKENS : blocks_for(positions.stop)] if positions else []
        )
        assert all(b != NO_BLOCK and counts[b] for b in used), "a free block was used"
        return [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in positions]
