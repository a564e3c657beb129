"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from phasesplit_app.loadtest.metrics import LATENCY_NAMES, STAGES, latencies_s, metrics_of
from phasesplit_app.loadtest.records import RequestRecord, Run
from phasesplit_app.loadtest.result import Result

MAX_TIMELINE_ROWS = 300

# The Okabe-Ito palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STAGE_COLOURS = {
    "outside the server": "#444444",
    "queue": "#cc79a7",
    "prefill": "#e69f00",
    "to first token": "#e69f00",
    "transfer": "#009e73",
    "decode": "#56b4e9",
    "failed": "#d50000",
}
_SHORTEST_S = 1e-4

matplotlib.rc("svg", fonttype="none", hashsalt="phasesplit")
matplotlib.rc("text", parse_math=False)  # Labels come from users, and may contain $.
matplotlib.rc("font", size=10)
matplotlib.rc("axes", grid=True, axisbelow=True)
matplotlib.rc("axes.spines", top=False, right=False)
matplotlib.rc("grid", color="#e6e6e6")
matplotlib.rc("legend", frameon=False)


def latency_against_rate(results: Sequence[Result]) -> str:
    figure, panels = new_figure(columns=2)
    for axes, (name, rank) in zip(panels, (("ttft_s", "p90"), ("token_gap_s", "p99")), strict=True):
        axes.set(title=f"{LATENCY_NAMES[name]}, {rank}", xlabel="requests/s", yscale="log")
        for index, result in enumerate(results):
            points = [
                (run.rate or metrics.requests_per_s, value, result.objective.met_by(run))
                for run in result.runs
                if (value := getattr(getattr(metrics := metrics_of(run), name), rank))
            ]
            rates, values, met = np.array(sorted(points)).reshape(-1, 3).T
            own = colour(index)
            axes.plot(rates, values, "o-", color=own, markerfacecolor="white")
            axes.scatter(rates[met > 0], values[met > 0], color=own, zorder=3)
        for limit_s in {getattr(result.objective, name) for result in results} - {None}:
            axes.axhline(limit_s, color="#666666", linestyle="--", linewidth=1)
        axes.set_xlim(left=0)
        _label_in_seconds(axes, "y")
    return as_svg(figure, panels[0].lines, results)


def distributions(results: Sequence[Result]) -> str:
    """Plot the cumulative distribution of each latency, in each result's main run."""
    figure, panels = new_figure(columns=2, rows=2)
    shares = np.concatenate([np.linspace(0, 0.95, 96), np.linspace(0.95, 1, 51)])
    for index, result in enumerate(results):
        for axes, (name, samples) in zip(panels, latencies_s(result.main_run).items(), strict=True):
            values = np.quantile(samples, shares).clip(_SHORTEST_S) if samples else shares * np.nan
            axes.plot(values, shares * 100, color=colour(index))
            axes.set(title=LATENCY_NAMES[name], ylabel="percentile", xscale="log")
    for axes in panels:
        _label_in_seconds(axes, "x")
    return as_svg(figure, panels[0].lines, results)


def timeline(run: Run) -> str:
    """Plot each request as a horizontal bar over time, coloured by stage."""
    figure, (axes,) = new_figure(columns=1, row_inches=4.5)
    every = max(1, -(-len(run.records) // MAX_TIMELINE_ROWS))
    bars: dict[str, list[tuple[int, float, float]]] = {stage: [] for stage in _STAGE_COLOURS}
    for row, record in list(enumerate(run.records))[::every]:
        start_s = record.planned_s
        for stage, spent_s in _stages(record).items():
            bars[stage].append((row, spent_s, start_s))
            start_s += spent_s
    for stage, spans in bars.items():
        if spans:
            rows, widths, lefts = zip(*spans, strict=True)
            axes.barh(rows, widths, 0.85 * every, lefts, color=_STAGE_COLOURS[stage], label=stage)
    axes.set(xlabel="seconds", ylabel="request" + f" (one in {every})" * (every > 1))
    axes.invert_yaxis()
    if any(bars.values()):
        axes.legend(loc="upper right")
    return as_svg(figure)


def _stages(record: RequestRecord) -> dict[str, float]:
    if record.ended_s is None:
        return {}
    if not record.succeeded:
        return {"failed": record.e2e_s}
    if record.timing is None:
        return {"to first token": record.ttft_s, "decode": record.e2e_s - record.ttft_s}
    inside = {stage[:-2]: getattr(record.timing, stage) for stage in STAGES}
    return {"outside the server": max(0, record.e2e_s - sum(inside.values())), **inside}


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def new_figure(columns: int, rows: int = 1, row_inches: float = 3.3) -> tuple[Figure, list[Axes]]:
    figure = Figure((9.5, row_inches * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _label_in_seconds(axes: Axes, which: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    if not np.isfinite(axis.get_data_interval()).all():
        axes.set(**{f"{which}lim": (0.01, 1)})
    low, high = axis.get_view_interval()
    # Widen a narrow range, so that it has at least two ticks.
    axes.set(**{f"{which}lim": (low / 1.3, max(high * 1.3, low * 5))})
    # Labels crowd sooner on the x axis than on the y axis.
    crowded = high > (30 if which == "x" else 300) * low
    axis.set_major_locator(LogLocator(subs=(1,) if crowded else (1, 2, 5)))
    axis.set_major_formatter(lambda s, _: f"{s:g} s" if s >= 1 else f"{s * 1e3:g} ms")
    axis.set_minor_formatter(NullFormatter())


def as_svg(figure: Figure, lines: Sequence[Artist] = (), results: Sequence[Result] = ()) -> str:
    if results:
        labels = [result.label for result in results]
        figure.legend(lines[: len(labels)], labels, loc="outside lower center", ncols=3)
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # Missing glyphs: the browser draws the text.
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
