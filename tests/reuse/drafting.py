"""Makes workers draft all the time, although a tiny random model repeats nothing."""

from phasesplit.core.step_cost import StepCostModel
from phasesplit.engine.scheduling.speculation.draft import Draft
from phasesplit.engine.scheduling.speculation.speculator import Speculator

CHEAP_DRAFTS = StepCostModel(1.0, 1e-3, 1e-9, 1e-3, 1e-9)


def draft_from(monkeypatch, texts, wrong_every=7):
    """Draft the rest of whichever of `texts` a sequence begins, with some tokens made wrong."""

    def propose(speculator, sequence):
        known = list(sequence.token_ids)
        text = next((each for each in texts if each[: len(known)] == known), [])
        drafted = [t ^ (i % wrong_every == 0) for i, t in enumerate([*text, *range(16)])]
        drafted = drafted[len(known) :][: max(0, speculator.max_draft_tokens(sequence))]
        return Draft(drafted, [1.0] * len(drafted))

    def add_drafts(speculator, step, step_tokens, itl_s, model):
        return real_add_drafts(speculator, step, step_tokens, float("inf"), CHEAP_DRAFTS)

    real_add_drafts = Speculator.add_drafts
    monkeypatch.setattr(Speculator, "propose", propose)
    monkeypatch.setattr(Speculator, "add_drafts", add_drafts)
