"""A whole load test, and the JSON in which it is saved."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json, to_json

from phasesplit_app.files.lines import FileError
from phasesplit_app.loadtest import goodput
from phasesplit_app.loadtest.metrics import Percentiles, metrics_of, percentiles
from phasesplit_app.loadtest.records import Run
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.arrivals import OfferedLoad

FORMAT_VERSION = 1
MAX_RESULT_BYTES = 4 << 30
_MIN_COMPLETION_RATIO = 0.75


@dataclass(frozen=True)
class WorkloadSummary:
    """A workload in figures."""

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


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass
class Result:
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
        whole = (run for run in self.runs if not run.interrupted)
        return {run.rate: self.objective.met_by(run) for run in whole if run.rate}

    @property
    def goodput(self) -> float | None:
        return goodput.goodput(self.met_at) if self.is_sweep else None

    @property
    def main_run(self) -> Run:
        """The run at the goodput or, if there is none, at the lowest rate."""
        goodput = self.goodput
        return min(self.runs, key=lambda run: (run.interrupted, run.rate != goodput, run.rate or 0))

    @property
    def goodput_is_settled(self) -> bool:
        return goodput.is_settled(self.met_at)

    @property
    def fell_behind(self) -> bool:
        """A short test can meet the objective at a rate that the server could not keep up."""
        return metrics_of(self.main_run).requests_per_s < _MIN_COMPLETION_RATIO * (
            self.goodput or 0
        )

    @property
    def objective_met(self) -> bool | None:
        return self.objective.met_by(self.main_run) if self.objective else None


def as_json(result: Result) -> bytes:
    """Figures are there for other programs. Reading recomputes them from the records."""

    def metrics(run: Run) -> dict[str, Any]:
        checks = result.objective.checks(run) if result.objective else []
        return {
            "rate": run.rate,
            **asdict(metrics_of(run, result.price_per_hour)),
            "objective_met": result.objective.met_by(run) if result.objective else None,
            "checks": checks,
        }

    saved: dict[str, Any] = {"format_version": FORMAT_VERSION, "goodput": result.goodput}
    saved["goodput_is_settled"] = result.goodput_is_settled and not result.fell_behind
    saved |= metrics(result.main_run) | vars(result)
    return to_json(saved | {"runs": [metrics(run) | vars(run) for run in result.runs]})


def read_result(path: Path) -> Result:
    try:
        if (size := path.stat().st_size) > MAX_RESULT_BYTES:
            raise FileError(path, None, f"it has {size:,} bytes. The limit is 4 GiB.")
        saved = from_json(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(path, None, f"{error.strerror}.") from None
    except ValueError as error:
        raise FileError(path, None, f"it is not JSON: {error}.") from None
    if not isinstance(saved, dict) or "format_version" not in saved or not saved.get("runs"):
        raise FileError(path, None, "it is not the result of `phasesplit loadtest --json`.")
    if (version := saved["format_version"]) != FORMAT_VERSION:
        problem = f"its format_version is {str(version)[:20]}, and this release reads 1. Upgrade."
        raise FileError(path, None, problem)
    try:
        return TypeAdapter(Result).validate_python(saved)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise FileError(path, None, f"{where}: {first['msg']}.") from None
