"""Keeps a CPU worker's step cost model right while its thread count changes."""

from phasesplit.core.step_cost import StepCostModel, StepWork


class ThreadScaling:
    """The scheduler's model is always for the worker's guaranteed threads.

    Borrowed cores can be taken back at any time, so plans and forecasts must not count on them.
    A step on another number of threads updates a model of its own. That one bounds the scheduler's,
    because N times the threads make a step between 1 and N times as fast.
    """

    def __init__(self, guaranteed_threads: int) -> None:
        self._guaranteed_threads = guaranteed_threads
        self._other_cost_models: dict[int, StepCostModel] = {}

    def for_guaranteed(self, cost_model: StepCostModel, threads: int) -> StepCostModel:
        """Return the scheduler's model, rescaled if another worker has started or stopped."""
        if threads == self._guaranteed_threads:
            return cost_model
        self._other_cost_models[self._guaranteed_threads] = cost_model
        estimate = cost_model.scaled(self._guaranteed_threads / threads)
        self._guaranteed_threads = threads
        return self._other_cost_models.pop(threads, estimate)

    def after_step(
        self, cost_model: StepCostModel, threads: int, work: StepWork, took_s: float
    ) -> StepCostModel:
        """Return the scheduler's model after a step on other than the guaranteed threads."""
        ratio = threads / self._guaranteed_threads
        other = self._other_cost_models.get(threads, cost_model.scaled(1 / ratio))
        other = self._other_cost_models[threads] = other.updated(work, took_s)
        low, high = other.scaled(min(1, ratio)), other.scaled(max(1, ratio))
        clamped = StepCostModel._make(map(min, map(max, cost_model, low), high))
        return clamped._replace(tail_factor=cost_model.tail_factor)
