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
from phasesplit_app.loadtest.slo import RATE_CHECK, SloCheck, SloSpec
from phasesplit_app.loadtest.workloads.arrivals import OfferedLoad
from phasesplit_app.loadtest.workloads.conversations import live_history_tokens
from phasesplit_app.loadtest.workloads.workload import Conversations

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
    conversations: Conversations | None = None
    live_history_tokens: int | None = None
    unusable_rows: int = 0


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
        conversations=workload.conversations,
        live_history_tokens=live_history_tokens(workload),
        unusable_rows=workload.unusable_rows,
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

    def runs_at(self, rate: float) -> list[Run]:
        """The completed runs at a rate. A sweep repeats the miss that decides the goodput."""
        return [run for run in self.runs if run.rate == rate and not run.interrupted]

    @property
    def met_at(self) -> dict[float, bool]:
        """For each rate, whether more than half of its completed runs met the SLO."""
        rates = dict.fromkeys(run.rate for run in self.runs if not run.interrupted)
        met = {rate: list(map(self.objective.met_by, self.runs_at(rate))) for rate in rates if rate}
        return {rate: 2 * sum(each) > len(each) for rate, each in met.items()}

    @property
    def goodput(self) -> float | None:
        return goodput_bounds(self.met_at)[0] if self.is_sweep else None

    @property
    def main_run(self) -> Run:
        """The run that summaries show: the one at the goodput, or else at the lowest rate."""
        if len(self.runs) == 1:
            return self.runs[0]
        if goodput := self.goodput:
            return next(filter(self.objective.met_by, self.runs_at(goodput)))
        # A sweep has no goodput only if most runs at its lowest rate missed. Show one of those.
        return min(
            self.runs, key=lambda run: (run.interrupted, run.rate or 0, self.objective.met_by(run))
        )

    @property
    def goodput_is_settled(self) -> bool:
        """Whether the server is known to miss the SLO at a rate at most 10% above the goodput."""
        goodput, lowest_miss = goodput_bounds(self.met_at)
        is_close = lowest_miss <= goodput * (1 + SWEEP_PRECISION)
        is_close &= not any(run.interrupted for run in self.runs)
        return is_close and [check.name for check in self.limiting_checks] != [RATE_CHECK]

    @property
    def limiting_checks(self) -> list[SloCheck]:
        """The checks that failed at the lowest rate that missed the SLO."""
        runs = self.runs_at(goodput_bounds(self.met_at)[1])
        failed = ([check for check in self.objective.checks(run) if not check.met] for run in runs)
        return max(failed, key=len, default=[])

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
        measured = metrics_of(run, result.price_per_hour)
        return {
            "rate": run.rate,
            **asdict(measured),
            "warnings": measured.warnings + result.objective.sample_warnings(run),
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
