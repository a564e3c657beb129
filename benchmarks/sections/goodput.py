"""Whole servers on every core: each one's goodput within an SLO, and its start-up time."""

import math
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.support import servers
from benchmarks.support.processes import COMMAND
from benchmarks.support.tables import summarize, table
from benchmarks.support.trials import RATES, ServerTrials, slo_ratio
from phasesplit_app.loadtest.records import Run
from phasesplit_app.loadtest.result import as_json
from phasesplit_app.loadtest.slo import SloSpec
from phasesplit_app.loadtest.workloads.workload import Workload

_TTFT_S, _ITL_S = 2, 0.1
SLO = SloSpec(_TTFT_S, _ITL_S)
_PROBE_REQUESTS, _PROBE_RATE = 25, 1.0
_FIRST_RATE = RATES[9]
_FAR_MISS_RATIO = 2
SLO_MULTIPLES = (1, 2, 4, 8)
_LATENCIES = ("TTFT p90, s", "ITL p99, ms")
_Probed = tuple[tuple[float, float], ServerTrials]
"""The (ITL, TTFT) of a short probe run, and the server with the flags that were probed."""


def compare_servers(
    model: str, workload: Workload, folder: Path, least_looser: int, repeats: int
) -> str:
    log = folder / "servers.log"
    for looser in SLO_MULTIPLES[SLO_MULTIPLES.index(least_looser) :]:
        slo = SloSpec(_TTFT_S * looser, _ITL_S * looser)
        probed = [_best_flags(each, slo, workload, folder) for each in servers.peers(model, log)]
        probed.sort(key=lambda pair: pair[0])
        if goodputs := _peer_goodputs(probed, slo, repeats):
            break
    else:
        return "No baseline met the SLO at any rate, even at its loosest."
    peer_rate = max(goodputs.values())
    every = [
        ServerTrials(server, server.first_flags, workload, folder)
        for server in servers.ours(model, slo, log)
    ]
    default, unsplit, fixed = every
    with default.session():
        default.runs_at(peer_rate)
        goodputs[default] = default.goodput(slo, 2 * peer_rate, repeats)
    with unsplit.session():
        goodputs[unsplit] = unsplit.goodput(slo, goodputs[default], repeats)
    with fixed.session():  # Only its ITL is reported.
        fixed.runs_at(peer_rate)
    every += [trials for _, trials in probed]
    _write_report(model, every, slo, folder)
    rows = [["Server", "Goodput, requests/s", "Over the best peer", *_LATENCIES, "Settings"]]
    for trials in (each for each in every if each is not fixed):
        figures = [f"under {peer_rate:g}", "", "", ""]
        if rate := goodputs.get(trials):
            figures = [f"{rate:g}", f"{rate / peer_rate:.2f}", *_latencies(trials.runs_at(rate))]
        rows.append([trials.server.name, *figures, f"`{trials.flags}`"])
    alike = [[f"At {peer_rate:g} requests/s", *_LATENCIES]]
    alike += [[each.server.name, *_latencies(each.runs_at(peer_rate, 0))] for each in every]
    note = "" if slo == SLO else "The SLO was loosened for all servers. "
    return (
        f"{note}The SLO is a p90 TTFT of {slo.ttft_s:g} s and a p99 ITL of {slo.token_gap_s:g} s, "
        f"for {len(workload.items)} requests of {workload.name}.\n\n{table(rows)}\n\n{table(alike)}"
    )


def start_up(model: str, folder: Path) -> str:
    """Time how long each server takes to be ready. Its first start only warms caches."""
    log = folder / "servers.log"
    times_s: dict[str, list[float]] = {}
    for server, starts in (
        (servers.ours(model, SLO, log)[0], 4),
        (servers.peers(model, log)[0], 2),
    ):
        for _ in range(starts):
            began_s = time.monotonic()
            with server.start(server.first_flags):
                times_s.setdefault(server.name, []).append(time.monotonic() - began_s)
    own, peer = (each[1:] for each in times_s.values())
    return (
        f"Ready in {summarize(own, 1)} s, and vLLM in {summarize(peer, 1)} s: "
        f"{median(own) / median(peer):.2f} of its time."
    )


def _best_flags(server: servers.Server, slo: SloSpec, workload: Workload, folder: Path) -> _Probed:
    """Tune one flag at a time, for ITL before TTFT: a lower rate improves only the TTFT."""

    def badness(flags: list[str]) -> tuple[float, float]:
        probe = ServerTrials(server, " ".join(flags), workload.repeated_to(_PROBE_REQUESTS), folder)
        with probe.session():
            failures, ttft, itl = slo.checks(*probe.runs_at(_PROBE_RATE))
        return (max(itl.measured, itl.limit) if failures.met else math.inf), ttft.measured

    best = [options[0] for options in server.choices]
    for index, options in enumerate(server.choices):
        best = min(([*best[:index], each, *best[index + 1 :]] for each in options), key=badness)
    return badness(best), ServerTrials(server, " ".join(best), workload, folder)


def _peer_goodputs(probed: list[_Probed], slo: SloSpec, repeats: int) -> dict[ServerTrials, float]:
    """Low rates take longest to run, so stop at a baseline that misses the best rate so far."""
    goodputs: dict[ServerTrials, float] = {}
    for (gap_s, _), trials in probed:
        best = max(goodputs.values(), default=0)
        with trials.session():
            if best and slo_ratio(trials.median_at(best, slo), slo) > 1:
                continue
            is_far = not best and (
                gap_s > slo.token_gap_s
                or slo_ratio(trials.median_at(_FIRST_RATE, slo), slo) > _FAR_MISS_RATIO
            )
            if is_far and trials.misses_at_every_rate(slo):
                continue
            if rate := trials.goodput(slo, best or _FIRST_RATE, repeats):
                goodputs[trials] = rate
    return goodputs


def _latencies(runs: list[Run]) -> list[str]:
    if not runs:
        return ["not run", ""]
    _, ttfts, itls = zip(*map(SLO.checks, runs), strict=True)
    ttfts_s, itls_ms = [each.measured for each in ttfts], [each.measured * 1e3 for each in itls]
    return [summarize(ttfts_s, 2), summarize(itls_ms)]


def _write_report(model: str, every: list[ServerTrials], slo: SloSpec, folder: Path) -> None:
    paths = [folder / f"sweep {index}.json" for index in range(len(every))]
    for path, trials in zip(paths, every, strict=True):
        # The peers name the model by its path on this machine.
        path.write_bytes(as_json(replace(trials.as_sweep(slo), model=model)))
    report = [*COMMAND, "report", *paths, "--output", folder / "report.html"]
    subprocess.run(report, check=True, capture_output=True)
