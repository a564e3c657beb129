"""The result of a whole load test, and its saved JSON form.

The dataclasses' field names are the JSON's keys, so they must not change.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic_core import to_json

from phasesplit_app.files.saved import read_saved
from phasesplit_app.loadtest.goodput import SWEEP_PRECISION, goodput_bounds
from phasesplit_app.loadtest.metrics import Percentiles, metrics_of, percentiles
from phasesplit_app.loadtest.records import Run
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.arrivals import OfferedLoad

FORMAT_VERSION = 1
_MIN_COMPLETION_RATIO = 0.75


@dataclass(frozen=True)
class WorkloadSummary:
    """A workload's statistics, without its requests."""

    name: str
    requests: int
    left_out: int
    prompt_tokens: int
    output_tokens: int
    prompt_tokens_are_estimated: bool
    prompt_length: Percentiles
    output_length: Percentiles
    longest_request_tokens: int
    reusable_prefix_share: float
    arrivals: str
    rate: float | None
    seed: int


def describe(load: OfferedLoad) -> WorkloadSummary:
    workload = load.workload
    prompts = [item.prompt_tokens for item in workload.items]
    outputs = [item.output_tokens for item in workload.items]
    return WorkloadSummary(
        name=workload.name,
        requests=len(prompts),
        left_out=workload.left_out,
        prompt_tokens=sum(prompts),
        output_tokens=sum(outputs),
        prompt_tokens_are_estimated=workload.has_real_prompts,
        prompt_length=percentiles(prompts),
        output_length=percentiles(outputs),
        longest_request_tokens=max(map(sum, zip(prompts, outputs, strict=True))),
        reusable_prefix_share=workload.reusable_tokens() / sum(prompts),
        arrivals=load.schedule.name if load.schedule else f"{load.concurrency} at a time",
        rate=load.rate,
        seed=workload.seed,
    )


def description_json(description: WorkloadSummary) -> bytes:
    return to_json({"format_version": FORMAT_VERSION, **vars(description)}, indent=2)


@dataclass
class Result:
    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    label: str
    target: str
    model: str
    began_at: str
    workload: WorkloadSummary
    objective: SloSpec
    price_per_hour: float | None
    is_sweep: bool
    notes: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def met_at(self) -> dict[float, bool]:
        """Whether the SLO was met, by the rate of each completed run."""
        whole = (run for run in self.runs if not run.interrupted)
        return {run.rate: self.objective.met_by(run) for run in whole if run.rate}

    @property
    def goodput(self) -> float | None:
        return goodput_bounds(self.met_at)[0] if self.is_sweep else None

    @property
    def main_run(self) -> Run:
        """The run that summaries show: the one at the goodput, or else at the lowest rate."""
        goodput = self.goodput
        return min(self.runs, key=lambda run: (run.interrupted, run.rate != goodput, run.rate or 0))

    @property
    def goodput_is_settled(self) -> bool:
        """Whether a rate at most 10% above the goodput is known to miss the SLO."""
        goodput, lowest_miss = goodput_bounds(self.met_at)
        return lowest_miss <= goodput * (1 + SWEEP_PRECISION)

    @property
    def fell_behind(self) -> bool:
        """Whether requests completed much more slowly than they arrived, at the goodput.

        A short test can meet the SLO at a rate that the server could not sustain.
        """
        min_rate = _MIN_COMPLETION_RATIO * (self.goodput or 0)
        return metrics_of(self.main_run).requests_per_s < min_rate

    @property
    def objective_met(self) -> bool | None:
        return self.objective.met_by(self.main_run) if self.objective else None


def as_json(result: Result) -> bytes:
    """The metrics are saved for other programs. `read_result` uses only the records."""

    def metrics(run: Run) -> dict[str, Any]:
        return {
            "rate": run.rate,
            **asdict(metrics_of(run, result.price_per_hour)),
            "objective_met": result.objective.met_by(run) if result.objective else None,
            "checks": result.objective.checks(run) if result.objective else [],
        }

    saved: dict[str, Any] = {"format_version": FORMAT_VERSION, "goodput": result.goodput}
    saved["goodput_is_settled"] = result.goodput_is_settled and not result.fell_behind
    saved |= metrics(result.main_run) | vars(result)
    return to_json(saved | {"runs": [metrics(run) | vars(run) for run in result.runs]})


def read_result(path: Path) -> Result:
    expected = "the result of `phasesplit loadtest --json`"
    return read_saved(path, Result, FORMAT_VERSION, "runs", expected)
