"""Turns a search's result into a recommendation, its cost, and warnings about its accuracy."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from pydantic_core import to_json

from phasesplit.core.errors import InvalidRequest
from phasesplit_app.loadtest.workloads.arrivals import Arrivals
from phasesplit_app.planner.hardware import TimesSource
from phasesplit_app.planner.limits import Limit, limit_of
from phasesplit_app.planner.overheads import BUSY_CORES, RouterLoad
from phasesplit_app.planner.search import RATE_STEP, Candidate, SearchResult
from phasesplit_app.planner.trial import Layout, Scenario
from phasesplit_app.planner.trial_size import STEADY_STATE_LATENCIES
from router.scheduling.policies import PolicyName

FORMAT_VERSION = 1

_POOL_FLAGS = ("--tensor-parallel", "--step-tokens", "--kv-cache-tokens")
"""The engine flags that `serve` also takes for each pool."""
_MAX_EXTRAPOLATION = 2
"""Warn if contexts or batches exceed the profiled range by this factor."""
_MAX_SPREAD = 0.25
"""Warn if the repeats of a timed step differ by more than this."""


def check_fits(scenario: Scenario) -> None:
    """Refuse a workload whose longest request exceeds a machine's KV pool or context."""
    longest = max(item.prompt_tokens + item.output_tokens for item in scenario.workload.items)
    for machine in scenario.hardware:
        if longest > (limit := min(machine.capacity_tokens, machine.max_model_len)):
            what = "KV pool holds" if limit == machine.capacity_tokens else "context holds"
            raise InvalidRequest(
                f"The longest request has {longest:,} tokens, and on {machine.name} the {what} "
                f"{limit:,}. See --prompt-scale, --skip-longer-than and --kv-cache-tokens."
            )


@dataclass(frozen=True)
class Plan:
    scenario: Scenario
    answer: SearchResult
    asked_rate: float | None
    """The --rate to serve at the lowest cost. None if the goal is the highest goodput."""

    @property
    def is_estimated(self) -> bool:
        """Whether any step times are estimated from the model's config, and not measured."""
        sources = (each.step_times_source for each in self.scenario.hardware)
        return TimesSource.ESTIMATE in sources

    @property
    def cost_unit(self) -> str:
        """What one unit of cost is: "USD", or an hour of a machine that has no price."""
        machines = self.scenario.hardware
        if any(each.price_is_known for each in machines):
            return "USD"
        if all(each.price_per_hour == 1 for each in machines):
            return "machine-hours"
        return "rank-hours" if machines[0].cpu_threads else "GPU-hours"

    def limit(self, candidate: Candidate) -> Limit | None:
        """What keeps the layout from serving more, or from meeting the SLO at all."""
        if candidate is self.answer.best and self.answer.is_link_the_limit:
            return Limit.KV_LINK
        return limit_of(self.scenario, candidate)

    def _beats(self, one: Candidate, other: Candidate) -> bool:
        if self.asked_rate:
            return one.rate / one.price_per_hour > other.rate / other.price_per_hour
        return one.rate > other.rate * RATE_STEP * 1.01  # One step of the grid may be noise.

    @property
    def best_unsplit(self) -> Candidate:
        chunked, whole = self.answer.unsplit, self.answer.unchunked
        return whole if self._beats(whole, chunked) else chunked

    @property
    def splitting_helps(self) -> bool:
        return self._beats(self.answer.best, self.best_unsplit)

    @property
    def recommended(self) -> Candidate | None:
        choice = self.answer.best if self.splitting_helps else self.best_unsplit
        return choice if choice.rate else None

    @property
    def serve_command(self) -> str | None:
        if self.recommended is None:
            return None
        scenario, layout = self.scenario, self.recommended.layout
        flags: dict[str, object] = {"--prefill": layout.prefill, "--decode": layout.decode}
        flags |= {"--mixed": layout.mixed} if layout.mixed else {}
        if (policy := scenario.policy_for(layout)) is not PolicyName.ADAPTIVE:
            flags["--policy"] = policy
        else:
            targets = zip(("--ttft", "--token-gap"), scenario.router_slo, strict=True)
            flags |= {flag: f"{time_s:g}" for flag, time_s in targets if time_s}
        machine, differing = scenario.pools(layout)[0][2], self._differing_flags(layout)
        flags |= dict(pair for pair in machine.engine_flags.items() if pair[0] not in differing)
        for role, _, each in scenario.pools(layout):
            own = (flag for flag in differing if flag in _POOL_FLAGS and flag in each.engine_flags)
            flags |= {f"--{role}-{flag[2:]}": each.engine_flags[flag] for flag in own}
        if not layout.chunked:
            flags["--step-tokens"] = scenario.step_tokens(layout, machine)
        if (load := self.router_load) and load.frontends:
            flags["--frontends"] = load.frontends
        words = (str(word) for pair in flags.items() for word in pair)
        return shlex.join(["phasesplit", "serve", machine.serve_model, *words])

    def _differing_flags(self, layout: Layout) -> list[str]:
        machines = [machine.engine_flags.items() for _, _, machine in self.scenario.pools(layout)]
        return sorted({flag for flag, _ in machines[0] ^ machines[-1]})

    @property
    def node_counts(self) -> dict[str, int] | None:
        """Nodes of each type in cluster.yaml. Mixed workers can run on either type."""
        if self.recommended is None:
            return None
        counts = list(self.recommended.layout[:2])
        counts[self.recommended.layout.mixed_pool] += self.recommended.layout.mixed
        return dict(zip(("prefill", "decode"), counts, strict=True))

    def cost_per_million(self, candidate: Candidate, with_prompts: bool = True) -> float | None:
        items = self.scenario.workload.items
        tokens = sum(item.output_tokens + item.prompt_tokens * with_prompts for item in items)
        tokens_per_hour = candidate.rate * tokens / len(items) * 3600
        return candidate.price_per_hour / tokens_per_hour * 1e6 if candidate.rate else None

    @property
    def router_load(self) -> RouterLoad | None:
        """For the recommended layout at its rate."""
        if (candidate := self.recommended) is None:
            return None
        items, rate = self.scenario.workload.items, candidate.rate
        pools = self.scenario.pools(candidate.layout)
        gpus = sum(count * machine.tensor_parallel for _, count, machine in pools)
        tokens = fmean(item.output_tokens for item in items)
        reports = candidate.trial.steps / candidate.trial.requests
        return RouterLoad.of(gpus, rate, rate * tokens, rate * reports)

    def warnings(self) -> Iterator[str]:
        workload, shown = self.scenario.workload, self.recommended or self.answer.best
        if self.is_estimated:
            yield (
                "Step times are estimates, from the model's config and the GPU's data sheet. "
                "Before you commit, rent one machine and run `phasesplit profile` on it."
            )
        lengths = [item.prompt_tokens + item.output_tokens for item in workload.items]
        long_tokens = round(np.percentile(lengths, 99))
        for machine in {machine.name: machine for machine in self.scenario.hardware}.values():
            if long_tokens > machine.profiled_context_tokens * _MAX_EXTRAPOLATION:
                yield (
                    f"The workload is far outside the profiled range: it reaches {long_tokens:,} "
                    f"tokens at p99, and {machine.name} was timed up to "
                    f"{machine.profiled_context_tokens:,}. Those times are extrapolated."
                )
            if (spread := machine.step_times.spread) > _MAX_SPREAD:
                yield (
                    f"Repeats of one step on {machine.name} differ by {spread:.0%}, and the plan "
                    "assumes as much. If the machine was busy with other work, profile it again."
                )
        prefill, decode = self.scenario.hardware
        gpu_prices = [each.price_per_hour / each.tensor_parallel for each in (prefill, decode)]
        has_no_prices = not (prefill.price_is_known or decode.price_is_known)
        if prefill.name != decode.name and (has_no_prices or math.isclose(*gpu_prices)):
            yield (
                f"{prefill.name} and {decode.name} have no prices, or the same price per GPU. "
                "If they differ in cost, give --machine-price and --decode-machine-price."
            )
        elif prefill.price_is_known != decode.price_is_known:
            yield "One pool has no known price. Give --machine-price and --decode-machine-price."
        profiled_batch = self.scenario.pools(shown.layout)[-1][2].step_times.max_decode_batch
        if shown.trial.max_decode_batch > profiled_batch * _MAX_EXTRAPOLATION:
            yield (
                f"Decode batches reach {shown.trial.max_decode_batch} sequences, far outside the "
                f"profiled range of {profiled_batch}. Those step times are extrapolated."
            )
        trial = shown.trial
        wanted_s = trial.median_e2e_s * STEADY_STATE_LATENCIES
        if shown.rate and (took_s := trial.requests / shown.rate / trial.machine_share) < wanted_s:
            yield (
                f"These {trial.requests:,} requests arrive within {took_s:.3g} s, too briefly for "
                "queues to settle, so the plan is optimistic. "
                f"Try --requests {round(shown.rate * wanted_s)}."
            )
        if shown.rate and not (shown.miss or self.asked_rate):
            yield "The SLO was met at every rate that was tried, so no limit was found."
        differing = [
            flag for flag in self._differing_flags(shown.layout) if flag not in _POOL_FLAGS
        ]
        if self.serve_command and differing:
            yield (
                f"The profiles differ in {', '.join(differing)}, which the command omits: `serve` "
                "gives all workers the same values. Use `phasesplit worker` to set them separately."
            )
        if (load := self.router_load) and load.frontends:
            yield (
                f"A single router would need about {load.one_process_cores:.1f} cores, and can use "
                f"only one. Serve with --frontends {load.frontends}, on a head node with "
                f"{load.frontends + 1} cores to spare."
            )
        if load and load.scheduler_cores > BUSY_CORES:
            yield (
                f"Even then, the scheduler would need about {load.scheduler_cores:.1f} cores, and "
                "can use only one. The figures assume that it keeps up, so run "
                f"{math.ceil(load.scheduler_cores / BUSY_CORES)} smaller clusters."
            )
        if workload.sampled_from and self.scenario.schedule.name == Arrivals.REPLAY:
            yield f"A sample hides bursts. --requests {workload.sampled_from} replays them all."
        if workload.has_real_prompts:
            yield "Real prompts have estimated lengths, and are assumed to share no prefixes."

    def as_json(self) -> bytes:
        scenario, answer, workload = self.scenario, self.answer, self.scenario.workload
        slo = scenario.slo
        hidden = ("step_times", "serve_model", "engine_flags", "max_model_len", "cpu_threads")
        prefill, decode = (
            {name: value for name, value in vars(machine).items() if name not in hidden}
            for machine in scenario.hardware
        )
        saved = {
            "format_version": FORMAT_VERSION,
            "simulated": True,
            "estimated_step_times": self.is_estimated,
            "cost_unit": self.cost_unit,
            "best": self._describe(answer.best),
            "unsplit": self._describe(answer.unsplit),
            "unsplit_unchunked": self._describe(answer.unchunked),
            "recommended": self.recommended and self._describe(self.recommended),
            "splitting_pays": self.splitting_helps,
            "link_is_the_limit": answer.is_link_the_limit,
            "serve_command": self.serve_command,
            "node_counts": self.node_counts,
            "projected_router_limit": (load := self.router_load)
            and {
                "frontends": load.frontends,
                "max_gpus_one_process": load.max_gpus_one_process,
                "max_gpus_with_frontends": load.max_gpus_with_frontends,
            },
            "warnings": list(self.warnings()),
            "splits": list(map(self._describe, answer.splits)),
            "asked_rate": self.asked_rate,
            "objective": {"ttft_s": slo.ttft_s, "token_gap_s": slo.token_gap_s}
            | {"splitwise": bool(slo.idle)},
            "workload": {"name": workload.name, "requests": len(workload.items)}
            | {"arrivals": scenario.schedule.name, "seed": workload.seed},
            "hardware": {"prefill": prefill, "decode": decode},
        }
        return to_json(saved, indent=1)

    def _describe(self, candidate: Candidate) -> dict[str, Any]:
        layout = candidate.layout
        return {
            **{role: getattr(layout, role) for role in ("prefill", "decode", "mixed")},
            "rate": candidate.rate,
            "policy": self.scenario.policy_for(layout),
            "hardware": {str(role): each.name for role, _, each in self.scenario.pools(layout)},
            "tensor_parallel": {
                str(role): each.tensor_parallel for role, _, each in self.scenario.pools(layout)
            },
            "price_per_hour": candidate.price_per_hour,
            "cost_per_million_tokens": self.cost_per_million(candidate),
            "cost_per_million_output_tokens": self.cost_per_million(candidate, with_prompts=False),
            "checks": candidate.trial.checks,
            "simulated_requests": candidate.trial.requests,
            "simulated_machine_share": candidate.trial.machine_share,
            "latencies": candidate.trial.latencies_s if candidate.rate else None,
            "limited_by": (limit := self.limit(candidate)) and limit.name.lower(),
        }
