"""A worker's KV tier, on a disk that is slow, loses entries, and outlives the worker."""

from phasesplit.core.kv.blocks import BLOCK_TOKENS
from phasesplit.engine.scheduling.tier_manager import TierManager


class Tier:
    def __init__(self, world, worker, cache, states):
        self._world, self._worker, self._cache, self._states = world, worker, cache, states
        host = world.chance.choice(list(world.disks))
        self._disk, kv = world.disks[host], worker.scheduler.kv
        self._state_group = kv.rules.state_group
        self.manager = TierManager(kv, host, [1000] * (self._state_group + 1))
        self._seen_keys, self._is_saving = set(), False
        self._refresh()

    def wake(self):
        if self.manager.has_unsaved and not self._is_saving:
            self._is_saving = True
            self._world.clock.run_process(self._save())

    def load(self, sequence):
        world, loaded = self._world, set()
        for entry in self.manager.loads[sequence].entries:
            if world.chance.random() < 0.3:
                yield world.delay_s()
            if entry.key in self._disk and world.chance.random() > 0.02:
                memory, place = self._place_of(entry)
                memory[place] = self._disk[entry.key]
                loaded.add(entry.key)
        world.seen["partial loads"] += len(loaded) < len(self.manager.loads[sequence].entries)
        self._worker.scheduler.finish_load(sequence, loaded)
        self._worker.wake()

    def _save(self):
        world, disk = self._world, self._disk
        while self._worker.is_alive and (
            entries := self.manager.begin_save(4000, disk.__contains__)
        ):
            yield 4 * world.delay_s()
            copies = [memory[place] for memory, place in map(self._place_of, entries)]
            are_good = self.manager.finish_save(entries)
            world.seen["saves of evicted blocks"] += not all(are_good)
            disk |= {e.key: c for e, c, good in zip(entries, copies, are_good, strict=True) if good}
            if disk and world.chance.random() < 0.1:
                del disk[world.chance.choice(list(disk))]
            self._refresh()
        self._is_saving = False

    def _refresh(self):
        self.manager.update({key: key in self._disk for key in self._seen_keys ^ self._disk.keys()})
        self._seen_keys = set(self._disk)

    def _place_of(self, entry):
        if entry.group == self._state_group:
            return self._states, slice(entry.block, entry.block + 1)
        return self._cache, slice(entry.block * BLOCK_TOKENS, (entry.block + 1) * BLOCK_TOKENS)
