"""A cluster without faults, in which one API key asks for far more than there is room for."""

from phasesplit.core.sampling import SamplingParams
from tests.simulator.world import Caller, World

GREEDY_REPLY_TOKENS = 150
MAX_WAIT_STEPS = 50
"""Until another key's first token. Waiting for one greedy reply to end would take longer.

Under an ITL target that cannot be met, its own prompt and one backlog take a step for each token.
"""


class KeyedCaller(Caller):
    def __init__(self, world, key, max_tokens, then=lambda: None):
        self._world, self._then, self._uses_cache = world, then, True
        self.prompt_ids = [
            world.chance.randrange(1, 50) for _ in range(world.chance.randint(1, 30))
        ]
        self.sampling = SamplingParams(max_tokens, seed=world.chance.getrandbits(32) + (key << 32))
        self.token_ids, self.outcome, self.request = [], None, None
        self.waited_steps, self.is_open_ended = None, False

    def send(self):
        self._steps_at_send = {each: each.steps for each in self._world.workers.values()}
        super().send()

    def _read(self):
        if self.waited_steps is None:
            self.waited_steps = max(w.steps - steps for w, steps in self._steps_at_send.items())
        super()._read()
        if self.outcome:
            self._then()


class GreedyWorld(World):
    """Key 0 fills every slot or all the KV. Keys 1 and 2 send small requests, one at a time."""

    BLOCKS, STEP_TOKENS, MAX_SEQUENCES = [30, 45, 200], [32, 64], [4, 16]
    PAUSE_CHANCE = 0

    def delay_s(self):
        """Without the long tail, during which a worker could take any number of steps."""
        return self.chance.uniform(0.005, 0.015)

    def can_fetch(self, receiver, sender):
        return True

    def run(self):
        clock, slots = self.clock, sum(w.scheduler.max_sequences for w in self.workers.values())
        self.callers = [KeyedCaller(self, 0, GREEDY_REPLY_TOKENS) for _ in range(slots + 4)]
        for caller in self.callers:
            clock.after(0.1, caller.send)
        others = []

        def send_next(key, left):
            if left:
                others.append(KeyedCaller(self, key, 10, lambda: send_next(key, left - 1)))
                clock.after(self.chance.uniform(0, 1), others[-1].send)

        self._start_router()
        for key in (1, 2):
            clock.after(0.5, send_next, key, 3)
        clock.run_process(self._tick())
        assert clock.run_until(10_000), "the system stopped making progress"
        self.callers += others
        self._check()
        assert all(caller.outcome == "finished" for caller in self.callers)
        waited_steps = max(caller.waited_steps for caller in others)
        assert waited_steps <= MAX_WAIT_STEPS, f"another key waited {waited_steps} steps"
        self.seen["resubmissions"] = self.dispatcher.recoveries
        return self.seen
