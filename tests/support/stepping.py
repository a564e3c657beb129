"""Runs a scheduler's steps with no model. Every sampled token is 7."""

from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_io import StepOutput


def commit(scheduler, step):
    scheduler.commit(step, StepOutput([SampledToken(7) for chunk in step if chunk.samples]), 0.01)


def advance(scheduler):
    """Run one step, and return each chunk's (attempt, start, end)."""
    step = scheduler.plan()
    commit(scheduler, step)
    return [(chunk.sequence.job.attempt_id, chunk.start, chunk.end) for chunk in step]
