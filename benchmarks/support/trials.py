"""Load tests of one server at chosen rates, each saved so that a benchmark can resume."""

import asyncio
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks.support.servers import Server
from phasesplit.client.requests import Messages, Prompt
from phasesplit_app.files.outputs import write_output
from phasesplit_app.loadtest.generator import LoadGenerator
from phasesplit_app.loadtest.goodput import goodput_bounds, next_probe
from phasesplit_app.loadtest.records import Run
from phasesplit_app.loadtest.result import Result, as_json, describe, read_result
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.targets.interface import StreamedReply
from phasesplit_app.loadtest.targets.openai_target import OpenAiTarget
from phasesplit_app.loadtest.workloads.arrivals import Arrivals, OfferedLoad, Schedule
from phasesplit_app.loadtest.workloads.conversations import HistoryFormat
from phasesplit_app.loadtest.workloads.prompts import DEFAULT_VOCAB_SIZE
from phasesplit_app.loadtest.workloads.workload import Workload, synthetic

RATES = [float(f"{0.25 * 1.08**notch:.3g}") for notch in range(100)]
"""Every server is tried at the same rates, 8% apart."""
_TIMEOUT_S = 600


def slo_ratio(run: Run, slo: SloSpec) -> float:
    """Return the worst measurement divided by its limit. Up to 1 meets the SLO."""
    return max(check.ratio for check in slo.checks(run))


class ServerTrials:
    """The runs of one server with one set of flags. It starts only if a run is not yet saved."""

    def __init__(self, server: Server, flags: str, workload: Workload, folder: Path) -> None:
        self.server, self.flags = server, flags
        self._workload, self._schedule = workload, Schedule(workload, Arrivals.POISSON)
        self._path = folder / f"{server.name} {flags} ({len(workload.items)}).json"
        self._stack, self._urls = ExitStack(), list[str]()
        began_at = datetime.now(UTC).isoformat(timespec="seconds")
        described = describe(OfferedLoad(workload, self._schedule, None, None))
        fresh = Result(server.name, flags, "", began_at, described, SloSpec(), None, False)
        self._result = read_result(self._path) if self._path.exists() else fresh

    def runs_at(self, rate: float, at_least: int = 1) -> list[Run]:
        while len(runs := [run for run in self._result.runs if run.rate == rate]) < at_least:
            self._run(rate, lambda run: False)
        return runs

    def misses_at_every_rate(self, slo: SloSpec) -> bool:
        """Try the lowest rate. That run is the slowest, so it stops once it is sure to miss."""
        items = self._workload.items
        gaps = sum(item.output_tokens - 1 for item in items)

        def is_lost(run: Run) -> bool:
            late = sum(
                (each.first_token_s or 0) - each.planned_s > (slo.ttft_s or math.inf)
                for each in run.records
            )
            gaps_s = [gap_s for each in run.records for gap_s in each.gaps_s]
            long = sum(gap_s > (slo.token_gap_s or math.inf) for gap_s in gaps_s)
            return late > 0.1 * len(items) + 1 or long > 0.01 * gaps + 1

        if RATES[0] not in self._rates() and not self._run(RATES[0], is_lost):
            return True
        return slo_ratio(self.median_at(RATES[0], slo), slo) > 1

    def median_at(self, rate: float, slo: SloSpec, at_least: int = 1) -> Run:
        runs = sorted(self.runs_at(rate, at_least), key=lambda run: slo_ratio(run, slo))
        return runs[len(runs) // 2]

    def goodput(self, slo: SloSpec, guess: float, repeats: int = 1) -> float:
        """Find the goodput and run it `repeats` times. If the median run misses, search again."""

        while rate := self._search(slo, guess):
            if len(self.runs_at(rate)) >= repeats:
                break
            self.runs_at(guess := rate, repeats)
        return rate

    def _search(self, slo: SloSpec, guess: float) -> float:
        """Return the goodput, or 0. Saved runs count, and the stride stays small: runs are slow."""
        first = min(range(len(RATES)), key=lambda index: abs(RATES[index] - guess))
        while True:
            met_at = {rate: slo.met_by(self.median_at(rate, slo)) for rate in self._rates()}
            missed_at = {RATES.index(rate): not met for rate, met in met_at.items()}
            if (index := next_probe(missed_at, range(len(RATES)), first, growth=1)) is None:
                return goodput_bounds(met_at)[0]
            self.runs_at(RATES[index])

    def as_sweep(self, slo: SloSpec) -> Result:
        runs = [self.median_at(rate, slo) for rate in self._rates()]
        return replace(self._result, objective=slo, is_sweep=True, runs=runs)

    @contextmanager
    def session(self) -> Iterator["ServerTrials"]:
        """Stop the server at the end, if it was started."""
        with self._stack:
            yield self
        self._urls = []

    def _rates(self) -> list[float]:
        return sorted({run.rate for run in self._result.runs if run.rate})

    def _run(self, rate: float, is_lost: Callable[[Run], bool]) -> bool:
        """Run at this rate until `is_lost`. Return whether it completed; only then is it saved."""
        if not self._urls:
            self._urls = self._stack.enter_context(self.server.start(self.flags))
        asyncio.run(self._send(run := Run(rate, None), self._schedule.times_s(rate), is_lost))
        if not any(record.succeeded for record in run.records):
            sys.exit(f"{self.server.name} failed every request: {run.records[0].detail}")
        print(f"  {self.server.name} ({self.flags}), {_outcome(run)}", flush=True)
        if not run.interrupted:
            self._result.runs.append(run)
            write_output(self._path, as_json(self._result))
        return not run.interrupted

    async def _send(
        self, run: Run, times_s: Sequence[float], is_lost: Callable[[Run], bool]
    ) -> None:
        target = _Replicas(self._urls)
        try:
            await target.connect()
            self._result.model = target.model
            warm_up = synthetic(4, 128, 8, 0)
            await LoadGenerator(target, Run(None, 4), _TIMEOUT_S).send(warm_up, None)
            psutil.cpu_times_percent()  # The next call counts from this one.
            load = LoadGenerator(target, run, _TIMEOUT_S).send(self._workload, times_s)
            sending = asyncio.create_task(load)
            while not sending.done() and not is_lost(run):
                await asyncio.wait([sending], timeout=2)
            sending.cancel()
            with suppress(asyncio.CancelledError):
                await sending
        finally:
            await target.close()


def _outcome(run: Run) -> str:
    if run.interrupted:
        return f"sure to miss at {run.rate:g}/s after {len(run.records)} requests"
    failures, ttft, itl = SloSpec(1, 1).checks(run)
    return (
        f"{len(run.records)} at {run.rate:g}/s: TTFT p90 {ttft.measured:.2f} s, ITL p99 "
        f"{itl.measured:.3f} s, {failures.measured} failed, "
        f"{psutil.cpu_times_percent().steal:.0f}% of the CPU taken by the hypervisor"
    )


class _Replicas:
    """Sends each request to the replica with the fewest open requests, like a load balancer."""

    def __init__(self, urls: list[str]) -> None:
        self.url, self.model = urls[0], ""
        self.vocab_size: int | None = DEFAULT_VOCAB_SIZE
        self.history_format = HistoryFormat.TEXT
        self._open = {OpenAiTarget(url): 0 for url in urls}

    async def connect(self) -> None:
        for target in self._open:
            await target.connect()
            self.model, self.vocab_size = target.model, target.vocab_size
            self.history_format = target.history_format

    async def send(
        self, prompt: Prompt | Messages, output_tokens: int, on_tokens: Callable[[], None]
    ) -> StreamedReply:
        target = min(self._open, key=self._open.__getitem__)
        self._open[target] += 1
        try:
            return await target.send(prompt, output_tokens, on_tokens)
        finally:
            self._open[target] -= 1

    async def close(self) -> None:
        for target in self._open:
            await target.close()
