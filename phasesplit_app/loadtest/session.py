"""One load test from start to end: a probe, idle baselines if needed, then a run or a sweep."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import median

from phasesplit import PhasesplitError
from phasesplit_app.loadtest.generator import LoadGenerator, max_open_streams
from phasesplit_app.loadtest.goodput import next_sweep_index, sweep_rate
from phasesplit_app.loadtest.metrics import metrics_of
from phasesplit_app.loadtest.records import Run
from phasesplit_app.loadtest.result import Result
from phasesplit_app.loadtest.slo import IdleLatency
from phasesplit_app.loadtest.targets.interface import Target
from phasesplit_app.loadtest.workloads.arrivals import OfferedLoad
from phasesplit_app.loadtest.workloads.workload import Workload

_PROBE_TIMEOUT_S = 60
_IDLE_QUANTILES = (0, 0.25, 0.5, 0.75, 0.9, 1)
_IDLE_REPEATS = 3
_IDLE_TOKENS = 32
_MISSES_TO_DECIDE = 2

ShowProgress = Callable[[str, Run, int], AbstractContextManager[object]]
"""Shows a run's progress, given its title and its number of requests."""


@dataclass
class LoadTest:
    """Fills `result` as it goes, so that Ctrl-C keeps the measurements so far."""

    target: Target
    load: OfferedLoad
    result: Result
    timeout_s: float
    show_progress: ShowProgress

    async def connect(self) -> None:
        if (wanted := self.load.concurrency or 0) > (limit := max_open_streams()):
            raise PhasesplitError(f"--concurrency is {wanted}, but this machine allows {limit}.")
        timeout_s = min(self.timeout_s, _PROBE_TIMEOUT_S)
        try:
            async with asyncio.timeout(timeout_s):
                await self.target.connect()
        except TimeoutError:
            problem = f"did not answer a probe request within {timeout_s:g} s."
            raise PhasesplitError(f"{self.target.url} {problem}") from None
        self.result.model = self.target.model
        if self.target.vocab_size is None and not self.load.workload.has_real_prompts:
            self.result.notes.append("The server refused token ids, so prompts were sent as words.")

    async def measure_idle(self) -> None:
        """Measure the baselines for slowdowns: prompts of several lengths, one at a time."""
        by_length = sorted(self.load.workload.items, key=lambda item: item.prompt_tokens)
        spread = (by_length[round(share * (len(by_length) - 1))] for share in _IDLE_QUANTILES)
        chosen = list({item.prompt_tokens: item for item in spread}.values())
        items = [
            replace(item, repeat=n, output_tokens=max(2, min(item.output_tokens, _IDLE_TOKENS)))
            for n, item in enumerate(chosen * _IDLE_REPEATS)
        ]
        run = Run(None, concurrency=1)
        independent = replace(self.load.workload, items=items, conversations=None)
        await self._send("Idle server", run, independent, None)
        if failed := [record for record in run.records if not record.succeeded]:
            hint = " See --prompt-scale and --skip-longer-than." * (failed[0].failure == "too_long")
            raise PhasesplitError(f"A request failed on the idle server: {failed[0].detail}{hint}")
        points = [
            IdleLatency(
                round(median(record.prompt_tokens for record in repeats)),
                median(record.ttft_s for record in repeats),
                median(record.tpot_s or 0 for record in repeats),
            )
            for repeats in (run.records[index :: len(chosen)] for index in range(len(chosen)))
        ]
        points.sort(key=lambda point: point.prompt_tokens)
        self.result.objective = replace(self.result.objective, idle=tuple(points))

    async def run_at(self, rate: float | None) -> Run:
        load = self.load
        run = Run(rate, load.concurrency)
        self.result.runs.append(run)
        times_s = load.schedule.times_s(rate or 1) if load.schedule else None
        await self._send(run.name, run, load.workload, times_s)
        return run

    async def sweep(self) -> None:
        """Run the workload at one rate after another, until the goodput is found."""
        result = self.result
        missed_at: dict[int, bool] = {}
        while (index := self._next_index(missed_at)) is not None:
            rate = sweep_rate(self.load.rate or 1, index)
            metrics = metrics_of(await self.run_at(rate))
            missed_at[index] = not result.met_at[rate]
            if metrics.failures.keys() & {"too_long", "refused"}:
                result.notes.append("Sweep stopped: the server refuses some requests at any rate.")
                return
            arriving_s = (metrics.requests - 1) / rate
            if all(result.met_at.values()) and arriving_s < (metrics.e2e_s.p50 or 0):
                result.notes.append(
                    "The server met the SLO with nearly all requests open at once, so there are "
                    "too few of them to find its goodput. Raise --requests."
                )
                return
        if not result.goodput:
            result.notes.append("No rate met the SLO. Loosen it, or start at a lower --rate.")

    def _next_index(self, missed_at: dict[int, bool]) -> int | None:
        """Go on searching or, once the search ends, repeat the miss that decides the goodput.

        One stall can make a short run miss, so two runs must agree. If they both meet the SLO,
        the search goes on above that rate.
        """
        if (index := next_sweep_index(missed_at)) is not None or not self.result.goodput:
            return index
        if (index := min((each for each in missed_at if missed_at[each]), default=None)) is None:
            return None
        runs = self.result.runs_at(sweep_rate(self.load.rate or 1, index))
        misses = sum(not self.result.objective.met_by(run) for run in runs)
        return index if misses < _MISSES_TO_DECIDE else None

    async def _send(
        self, title: str, run: Run, workload: Workload, times_s: list[float] | None
    ) -> None:
        with self.show_progress(title, run, len(workload.items)):
            await LoadGenerator(self.target, run, self.timeout_s).send(workload, times_s)
