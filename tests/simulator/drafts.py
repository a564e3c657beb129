"""Drafts for the toy model, which repeats nothing: its true next tokens, with some made wrong."""

from phasesplit.engine.scheduling.speculation.draft import Draft
from phasesplit.engine.scheduling.speculation.speculator import Speculator
from tests.simulator.toy_model import VOCABULARY, undisturbed


class NoisySpeculator(Speculator):
    def __init__(self, world, kv, steps_in_flight):
        super().__init__(kv, VOCABULARY, steps_in_flight)
        self._world, self._error_rate = world, world.chance.choice([0, 0.1, 0.5])
        self._texts = {}

    def propose(self, sequence):
        job, chance = sequence.job, self._world.chance
        if sequence not in self._texts:
            reply = undisturbed(job.prompt_ids, job.sampling, self._world.rules)
            self._texts[sequence] = [*job.prompt_ids, *reply, *range(16)]  # Past its end too.
        tokens = min(self.max_draft_tokens(sequence), chance.randint(0, 15))
        truth = self._texts[sequence][len(sequence.token_ids) :][: max(0, tokens)]
        drafted = [each ^ (chance.random() < self._error_rate) for each in truth]
        return Draft(drafted, [1.0] * len(drafted))
